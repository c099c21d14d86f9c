"""The images of a scan's frames, and of all of them together."""

from dataclasses import dataclass, replace

import numpy as np

from petlens.core import limits
from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.volume import Volume
from petlens.model.field import image_grid
from petlens.model.likelihood import Likelihood
from petlens.model.scatter_fit import with_scatter
from petlens.model.system import SystemModel
from petlens.reconstruction.frames import Steps, has_moved, ignoring_motion, reconstruct_window
from petlens.workflows.arguments.options import ReconOptions
from petlens.workflows.results.sidecar import FrameRecord

COMPARED_PROMPTS = 6e7  # an uncorrected image is only for looking at


@dataclass(frozen=True, eq=False)
class FrameImage:
    """An unsmoothed image in the model's unit. Its `likelihood` may hold a gigabyte of counts."""

    image: Volume
    steps: Steps
    likelihood: Likelihood


class Frames:
    """`whole` is the model of all the windows together, with its scatter."""

    def __init__(self, model: SystemModel, windows: Array, options: ReconOptions) -> None:
        self.model, self.options, self.grid = model, options, image_grid(model, options.voxel_mm)
        if np.prod(self.grid.shape, dtype=float) * max(len(windows), 10) > limits.OUTPUT_VOXELS:
            raise InputError(
                f"{len(windows)} frames of {self.grid.shape} voxels are more than the limit: use larger voxels or "
                "fewer frames"
            )
        self.blocks = np.concatenate([model.scan.blocks(*window) for window in windows])
        self.whole = with_scatter(model.during(windows[0, 0], windows[-1, 1]), self.blocks)

    def together(self) -> FrameImage:
        return self._imaged(self.whole, self.blocks)

    def _imaged(self, model: SystemModel, blocks: Array) -> FrameImage:
        return FrameImage(*reconstruct_window(model, blocks, self.grid, self.options.iterations, self.options.psf_mm))

    def one(self, window: Array) -> FrameImage | None:
        """None if the window holds no prompts."""
        if not self.model.scan.prompts_in(blocks := self.model.scan.blocks(*window)):
            return None
        return self._imaged(with_scatter(self.model.during(*window), blocks, self.whole), blocks)

    def record(self, window: Array, imaged: FrameImage | None) -> FrameRecord:
        scan, own = self.model.scan, self.model.scan.blocks(*window)
        counts = FrameRecord(
            scan.prompts_in(own), scan.delayeds_in(own), scan.live_s(*window), self.model.randoms_in(own)
        )
        if imaged is None:
            return counts
        return replace(counts, scatter_fraction=imaged.likelihood.model.scatter_fraction, steps=imaged.steps)

    def uncorrected(self, corrected: Volume) -> Volume:
        """All the windows without motion correction, from their mean image with it."""
        if not has_moved(self.whole, self.blocks):
            return corrected
        sample = self.model.scan.sample(self.blocks, COMPARED_PROMPTS)
        return ignoring_motion(self.whole, sample, corrected, self.options.iterations, self.options.psf_mm)
