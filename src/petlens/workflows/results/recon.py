"""A reconstructed image, with its curves, files and page."""

from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from petlens.core.compute import Array, each
from petlens.core.regions import Regions
from petlens.core.volume import Volume
from petlens.imaging.resampling import region_means
from petlens.io.images.nifti import write_nifti
from petlens.io.outputs.folder import ALIGNED_MUMAP, Stage, Writer, write_json
from petlens.io.tables.delimited import write_table
from petlens.report.content import Section
from petlens.workflows.arguments.options import ReconOptions
from petlens.workflows.results.base import Result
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

    @property
    def _frames(self) -> Array:
        return np.moveaxis(self.image.data.reshape(*self.image.grid.shape, -1), 3, 0)

    @property
    def mean_image(self) -> Volume:
        """The mean over all frames, weighted by their counting time."""
        weights = np.array(self.sidecar["LiveTime"]) + 1e-9
        return self.image.holding(np.tensordot((weights / weights.sum()).astype(np.float32), self._frames, 1))

    @property
    def tacs(self) -> pd.DataFrame | None:
        """Each region's mean in each frame; NaN for a frame in a pause, or a region outside the image."""
        if self.regions is None:
            return None
        means = np.array(each(partial(region_means, regions=self.regions), list(map(self.image.holding, self._frames))))
        means[np.array(self.sidecar["LiveTime"]) == 0] = np.nan
        columns = ["frame_start", "frame_end", *self.regions.distinct_names]
        return pd.DataFrame(np.column_stack([self.windows_s, means]), columns=columns)

    def _ratios(self, tacs: pd.DataFrame) -> pd.DataFrame:
        assert self.regions is not None
        chosen, means = self.regions.choose(self.options.reference_region), tacs.to_numpy()[:, 2:]
        level = np.average(means[:, chosen], axis=1, weights=self.regions.volumes_ml[chosen])
        ratios = means / np.where(level > 0, level, np.nan)[:, None]
        return pd.DataFrame(np.column_stack([self.windows_s, ratios]), columns=tacs.columns)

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
        if self.regions is not None and (tacs := self.tacs) is not None:
            files["tacs.tsv"] = partial(write_table, table=tacs)
            files["aligned_labels.nii.gz"] = partial(write_nifti, volume=self.regions.labels)
            if self.options.reference_region:
                files["ratios.tsv"] = partial(write_table, table=self._ratios(tacs))
        if self.options.dicom:
            from petlens.io.images.dicom_writer import write_dicom

            files["dicom"] = partial(write_dicom, image=self.image, sidecar=self.sidecar)
        return [Stage("recon", self.sources, asdict(self.options), files, self.facts | {"strains": self.strains})]

    def _describe(self) -> list[Section]:
        from petlens.report.image import add_curves, image_section

        section = image_section(self.mean_image, self.before, self.sidecar, self.mumap, self.regions)
        if len(self.windows_s) > 1 and (tacs := self.tacs) is not None:
            add_curves(section, tacs, self.sidecar["Units"])
        section.notes, section.facts = self.remarks, self.facts
        return [section]
