"""The Fisher information of a scan, from its cells of lines."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from petlens.core.compute import Array, each
from petlens.model.cells import Cells
from petlens.operators.lines import LineGrid

FAINTEST = 1e-3  # of a typical line's rate. A line that expects nothing at all would hold endless information
GRAM_STEP, GRAM_GROUPS = 3, 14  # every third view is enough, and a few of those at a time spare the memory


@dataclass(frozen=True, eq=False)
class Information:
    """I = Aᵀ diag(1/λ) A = Pᵀ diag(weight) P, where P gives line integrals, in one over the image's unit squared."""

    cells: Cells
    weight: Array

    @classmethod
    def at(cls, cells: Cells, image: Array) -> "Information":
        """At the activity `image`, where λ = trues · P image + background."""
        trues, integrals = cells.trues, cells.project(image)
        floor = np.float32(FAINTEST * np.vdot(trues, integrals) / trues.sum())
        return cls(
            cells, trues**2 / (np.maximum(trues * integrals + cells.background, trues * floor) + np.float32(1e-30))
        )

    def apply(self, image: Array) -> Array:
        return self.cells.backproject(self.weight * self.cells.project(image))

    def gram(self, images: list[Array]) -> Array:
        """(n, n): vᵢᵀ I vⱼ, from every third view."""
        images = [np.ascontiguousarray(image, np.float32) for image in images]

        def part(group: int) -> Array:
            views = slice(GRAM_STEP * group, None, GRAM_STEP * GRAM_GROUPS)
            root = np.sqrt(GRAM_STEP * self.weight[views])
            rows = np.array([(root * self.cells.project(image, views)).ravel() for image in images])
            chunks = (rows[:, start : start + 65536].astype(float) for start in range(0, rows.shape[1], 65536))
            return np.sum([np.dot(chunk, chunk.T) for chunk in chunks], axis=0)

        return np.sum(each(part, range(GRAM_GROUPS)), axis=0)

    def everywhere(self, one: Array, other: Array) -> Array:
        """aᵀ I b for two round patterns in cubes of one odd size, centred on each voxel in turn.

        A round pattern casts the same shadow in every view, so this back-projects the weights, convolved with the
        product of the two shadows. Voxels must be the size of the cells.
        """
        lines, size = self.cells.lines, len(one)
        around = LineGrid((1, 1, size, size), 1.0, lines.step_mm, np.zeros(3))
        shadows = [around.project(pattern)[0, 0] for pattern in (one, other)]
        shape = [fft.next_fast_len(length + size - 1, True) for length in lines.shape[2:]]
        spectrum = fft.rfft2(shadows[0] * shadows[1], shape)
        middle = (..., *(slice(size // 2, size // 2 + length) for length in lines.shape[2:]))
        table = np.array([fft.irfft2(fft.rfft2(view, shape) * spectrum, shape)[middle] for view in self.weight])
        return self.cells.backproject(table / np.float32(lines.step_mm))
