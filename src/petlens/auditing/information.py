"""The Fisher information of a scan as an operator on images, through a table over lines."""

import numpy as np
from scipy import fft

from petlens.core.compute import Array
from petlens.core.volume import Grid, Volume
from petlens.imaging.resampling import resample
from petlens.physics.attenuation import transmission
from petlens.physics.lines import LineGrid
from petlens.physics.moving import regrid
from petlens.reconstruction.model import Model
from petlens.reconstruction.sensitivity import exposure


class Information:
    """I = Aᵀ diag(1/λ) A at the activity `image`, leaving out time of flight."""

    def __init__(self, model: Model, blocks: Array, image: Volume) -> None:
        assert model.mumap is not None
        self.grid: Grid = image.grid
        self.lines, gain = exposure(model, blocks, self.grid)
        passed = transmission(self.lines, model.mumap)
        pairs, _ = model.sample_pairs(blocks, 200_000)
        middle_mm = (pairs.starts_mm + pairs.ends_mm) / 2
        central = np.hypot(middle_mm[0], middle_mm[1]) < 120
        rate = passed * self.lines.project(image) + np.float32(pairs.randoms[central].sum() / pairs.gain[central].sum())
        if model.scatter is not None:
            rate += regrid(model.scatter.lines, model.scatter.table, self.lines, np.eye(4)[None], np.ones(1))
        self._weight = np.maximum(gain, 0) * passed**2 / np.maximum(rate, np.float32(1e-3) * rate.mean())

    def project(self, image: Array) -> Array:
        return self.lines.project(Volume(image, self.grid.affine))

    def gram(self, images: list[Array]) -> Array:
        """vᵢᵀ I vⱼ, from every third view."""
        views = slice(None, None, 3)
        root = np.sqrt(3 * self._weight[views])
        rows = np.array([(root * self.lines.project(Volume(each, self.grid.affine), views)).ravel() for each in images])
        chunks = (rows[:, start : start + 65536].astype(float) for start in range(0, rows.shape[1], 65536))
        return np.sum([chunk @ chunk.T for chunk in chunks], axis=0)

    def apply(self, image: Array) -> Array:
        return resample(self.lines.backproject(self._weight * self.project(image)), self.grid).data

    def everywhere(self, one: Array, other: Array) -> Array:
        """aᵀ I b for two round patterns in cubes of one odd size, centred on each voxel in turn."""
        lines, size = self.lines, len(one)
        around = LineGrid((1, 1, size + 2, size + 2), 1.0, lines.step_mm, np.zeros(3))
        affine = Grid.centred(one.shape, lines.step_mm, np.zeros(3)).affine
        shadows = [around.project(Volume(pattern, affine))[0, 0] for pattern in (one, other)]
        shape = [fft.next_fast_len(length + size + 1, True) for length in lines.shape[2:]]
        spectrum = fft.rfft2(shadows[0] * shadows[1], shape)
        middle = (..., *(slice(size // 2 + 1, size // 2 + 1 + length) for length in lines.shape[2:]))
        table = np.array([fft.irfft2(fft.rfft2(view, shape) * spectrum, shape)[middle] for view in self._weight])
        return resample(lines.backproject(table / np.float32(lines.step_mm)), self.grid).data
