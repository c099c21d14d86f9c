"""Named regions of a label image."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np

from petlens.core import freesurfer, limits
from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.volume import Volume


@dataclass(frozen=True, eq=False)
class Regions:
    """Label 0 is the background. Every per-region array follows the order of `indices`."""

    labels: Volume
    known_names: Mapping[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self) == 0:
            raise InputError("the label image holds no region: every voxel is 0")
        if len(self) > limits.REGIONS:
            raise InputError(f"the label image has {len(self):,} regions; the limit is {limits.REGIONS:,}")

    @cached_property
    def _sorted(self) -> tuple[Array, Array, Array]:
        voxels = np.argwhere(self.labels.data).astype(np.int32)
        values = self.labels.data[tuple(voxels.T)]
        order = np.argsort(values, kind="stable")
        indices, starts = np.unique(values[order], return_index=True)
        return indices, starts, voxels[order]

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def indices(self) -> Array:
        return self._sorted[0]

    @cached_property
    def voxels(self) -> list[Array]:
        """Each region's voxel indices, (n, 3)."""
        _, starts, voxels = self._sorted
        return np.split(voxels, starts[1:])

    @property
    def names(self) -> list[str]:
        indices = self.indices.tolist()
        known = self.known_names or (freesurfer.NAMES if freesurfer.is_freesurfer(indices) else {})
        return [known.get(index, f"region {index}") for index in indices]

    @property
    def distinct_names(self) -> list[str]:
        """For column headings: a name that two regions share is followed by the index."""
        names = self.names
        while max((counts := Counter([*names, "frame_start", "frame_end"])).values()) > 1:
            names = [f"{name} {index}" if counts[name] > 1 else name for index, name in zip(self.indices, names)]
        return names

    @property
    def volumes_ml(self) -> Array:
        return np.array([len(voxels) for voxels in self.voxels]) * self.labels.grid.voxel_ml

    @property
    def centre_mm(self) -> Array:
        """The centroid of all regions together."""
        return np.average(self.centroids_mm, axis=0, weights=self.volumes_ml)

    @property
    def centroids_mm(self) -> Array:
        return self.labels.grid.to_mm(np.array([voxels.mean(0) for voxels in self.voxels]))

    def paint(self, values: Array) -> Volume:
        """An image with one value per region, and 0 outside."""
        data = np.zeros(self.labels.data.shape, np.float32)
        for voxels, value in zip(self.voxels, values):
            data[tuple(voxels.T)] = value
        return self.labels.holding(data)

    def moved(self, matrix: Array) -> "Regions":
        moved = Regions.__new__(Regions)  # the voxels are the same, and sorting them again would take a while
        vars(moved).update(vars(self), labels=self.labels.moved(matrix))
        return moved

    def choose(self, wanted: str | Sequence[str]) -> Array:
        """A mask of the regions named: by index, name or a pattern such as `*hippocampus*`, in any letter case."""
        names = [plain_name(name) for name in self.names]
        chosen = np.zeros(len(self), bool)
        for text in [wanted] if isinstance(wanted, str) else wanted:
            pattern = plain_name(str(text))
            found = [
                pattern in (name, str(index)) or fnmatchcase(name, pattern) for index, name in zip(self.indices, names)
            ]
            if not any(found):
                near = [name for name, plain in zip(self.names, names) if pattern in plain][:4]
                unnamed = all(name.startswith("region ") for name in names)
                hint = f"; did you mean {', '.join(near)}?" if near else "; give `names`" if unnamed else ""
                raise InputError(f"no region is called {text!r}{hint}")
            chosen |= found
        return chosen


def plain_name(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())
