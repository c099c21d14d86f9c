"""A reconstructed image, with its curves, files and page."""

from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from petlens.core.compute import Array, each
from petlens.core.poses import Poses, brain_points_mm
from petlens.core.regions import Regions
from petlens.core.volume import Grid, Volume
from petlens.imaging.levels import outline
from petlens.imaging.resampling import interpolated, region_means
from petlens.io.images.nifti import write_nifti
from petlens.io.outputs.folder import ALIGNED_MUMAP, Stage, Writer, write_json
from petlens.io.poses.transforms import itk_text, lta_text
from petlens.io.tables.delimited import write_table
from petlens.quantification.rows import Rows
from petlens.report.content import Atlas, Section
from petlens.tracking.movements import Movements
from petlens.workflows.arguments.options import ReconOptions
from petlens.workflows.results.base import Result
from petlens.workflows.results.regional import Fitted, Regional
from petlens.workflows.results.sidecar import FrameRecord


@dataclass(eq=False)
class ReconResult(Result):
    """An image in the reference position.

    Attributes:
        image: 3-D, or 4-D with `frames`.
        windows_s: (frames, 2): the start and stop of each.
        sidecar: the content of pet.json, with the unit and each frame's counts.
        mumap: the attenuation map as it was used, or None without one, and for a folder from before version 0.4.
        regions: the labels as they were used.
        before: with `compare`, the image without motion correction.
        strains: for each input that the events could test, the test's figure over its limit. Above 1, it failed.
        regional: with labels, each region's values and their errors; None for a folder from before version 0.7.
        to_t1: with a T1, the 4 × 4 matrix that takes a point of `image` to the same anatomy there.
    """

    command = "recon"
    title = "Reconstruction"
    image: Volume
    windows_s: Array
    sidecar: dict[str, Any]
    mumap: Volume | None
    options: ReconOptions
    regions: Regions | None = None
    before: Volume | None = None
    strains: dict[str, float] = field(default_factory=dict)
    counts: list[FrameRecord] = field(default_factory=list)
    regional: Regional | None = None
    to_t1: Array | None = None
    t1_grid: Grid | None = None
    fitted: Fitted | None = None
    poses: Poses | None = None  # for the report,
    t1: Volume | None = None  # as is this: the T1 around the head, in the reference position

    @property
    def _frames(self) -> Array:
        return np.moveaxis(self.image.data.reshape(*self.image.grid.shape, -1), 3, 0)

    @property
    def mean_image(self) -> Volume:
        """The mean over all frames, weighted by their counting time."""
        weights = np.array(self.sidecar["LiveTime"]) + 1e-9
        return self.image.holding(np.tensordot((weights / weights.sum()).astype(np.float32), self._frames, 1))

    def _without_pauses(self, by_frame: Array) -> Array:
        return np.where(self.sidecar["LiveTime"], by_frame.T, np.nan).T

    @property
    def tacs(self) -> pd.DataFrame | None:
        """Each region's mean in each frame; NaN for a frame in a pause, or a region outside the image."""
        if self.regions is None:
            return None
        if self.regional is not None:
            return self.regional.curves("mean").iloc[:, : 2 + len(self.regions)]
        means = np.array(each(partial(region_means, regions=self.regions), list(map(self.image.holding, self._frames))))
        columns = ["frame_start", "frame_end", *self.regions.distinct_names]
        return pd.DataFrame(np.column_stack([self.windows_s, self._without_pauses(means)]), columns=columns)

    @property
    def image_t1w(self) -> Volume | None:
        """The image in the T1's space, by linear interpolation, or None without a T1.

        A static one is on the T1's own grid. A dynamic one would be too large, so it has the T1's axes but keeps its
        own voxel size and extent.
        """
        if self.to_t1 is None or (grid := self.t1_grid) is None:
            return None
        moved = [self.image.holding(np.ascontiguousarray(frame)).moved(self.to_t1) for frame in self._frames]
        if self.image.data.ndim == 3:
            return interpolated(moved[0], grid)
        axes = np.eye(4)
        axes[:3, :3] = grid.affine[:3, :3] / grid.voxel_mm
        own = self.mean_image.moved(np.linalg.inv(axes) @ self.to_t1)
        box = Grid.covering(*own.bounds_mm(), self.options.voxel_mm)
        grid = Grid(box.shape, axes @ box.affine)
        return Volume(np.stack([interpolated(frame, grid).data for frame in moved], -1), grid.affine)

    def _stages(self) -> list[Stage]:
        stem = "nac_pet" if self.mumap is None else "pet"
        files: dict[str, Writer] = {
            f"{stem}.nii.gz": partial(write_nifti, volume=self.image),
            f"{stem}.json": partial(write_json, content=self.sidecar),
        }
        if self.mumap is not None:
            files[ALIGNED_MUMAP] = partial(write_nifti, volume=self.mumap)
        if self.before is not None:
            files[f"uncorrected_{stem}.nii.gz"] = partial(write_nifti, volume=self.before)
        if self.regions is not None and self.regional is not None:
            own = slice(2 + len(self.regions))  # the columns of the labels' own regions
            files |= self.regional.files(self.sidecar)
            files["tacs.tsv"] = partial(write_table, table=self.tacs)
            files["aligned_labels.nii.gz"] = partial(write_nifti, volume=self.regions.labels)
            if self.options.reference_region:
                files["ratios.tsv"] = partial(write_table, table=self.regional.curves("mean_ratio").iloc[:, own])
        if self.to_t1 is not None and self.t1_grid is not None and (moved := self.image_t1w) is not None:
            files[f"{stem}_t1w.nii.gz"] = partial(write_nifti, volume=moved)
            texts = {
                "pet_to_t1w.lta": lta_text(self.to_t1, self.image.grid, self.t1_grid),
                "pet_to_t1w.tfm": itk_text(np.linalg.inv(self.to_t1)[None]),  # ITK maps the fixed image's points
            }
            files |= {name: partial(Path.write_text, data=text) for name, text in texts.items()}
        if self.options.dicom:
            from petlens.io.images.dicom_writer import write_dicom

            files["dicom"] = partial(write_dicom, image=self.image, sidecar=self.sidecar)
        return [Stage("recon", self.sources, asdict(self.options), files, self.facts | {"strains": self.strains})]

    def _describe(self) -> list[Section]:
        from petlens.report import regions as of_regions
        from petlens.report.image import add_frames, image_section

        mean, unit, fitted = self.mean_image, self.sidecar["Units"], self.fitted is not None
        section = image_section(mean, self.before, self.sidecar, self.facts, self.mumap, self.regions, self.t1)
        section.notes, section.facts = self.remarks, self.facts
        frames = [] if self.regional is None else of_regions.frames_of(self.regional.table)
        if len(self.windows_s) > 1:
            add_frames(section, self.image, self.windows_s, self.sidecar)
            points_mm = brain_points_mm(mean.centroid_mm()) if self.regions is None else self.regions.centroids_mm
            movements = self.poses and Movements(self.poses, points_mm)
            curves = frames or self._without_pauses(self._frames[:, outline(mean, 0.5).data].mean(1))
            section.charts = [of_regions.curves_chart(curves, self.windows_s, unit, fitted, movements or None)]
        if self.regions is not None and self.regional is not None:
            rows = Rows.of(self.regions, self.options.merge, ())
            section.atlas = Atlas(self.regions, rows.names, rows.members)
            of_regions.add_values(section, frames, len(rows.names), unit, fitted)
            if self.regional.asymmetry is not None:
                of_regions.add_asymmetry(section, self.regional.asymmetry, rows.names)
        return [section]
