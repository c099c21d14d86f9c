"""The table of regions, frame by frame: the image's mean, the activity from the events, and the errors of both."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from petlens.core import limits
from petlens.core.compute import Array
from petlens.core.poses import LEVERS_MM, translation
from petlens.core.volume import Volume
from petlens.imaging.resampling import region_means
from petlens.judging.labels import covers_part_of_brain
from petlens.model.field import image_grid
from petlens.model.likelihood import Likelihood
from petlens.quantification.asymmetry import asymmetries
from petlens.quantification.errors import covariance_of, ratios_to_last
from petlens.quantification.fit import VOXEL_MM, RegionalModel
from petlens.quantification.image_noise import ImageNoise
from petlens.quantification.rows import Rows
from petlens.quantification.scoring import Estimate
from petlens.reconstruction.frames import COARSE_MM, plain_likelihood
from petlens.workflows.arguments.options import ReconOptions
from petlens.workflows.results.regional import Fitted, Regional
from petlens.workflows.steps.anatomy import Anatomy
from petlens.workflows.steps.images import FrameImage

TIMES = 50  # at which a frame's pose errors are read


def _likelihood(imaged: FrameImage) -> Likelihood:
    """The image's own if that will do, so that the activity does not depend on how the image was made."""
    own = imaged.likelihood
    if own.grid.voxel_mm[0] == VOXEL_MM and not own.psf_mm:
        return own
    return plain_likelihood(own.model, own.blocks, image_grid(own.model, VOXEL_MM))


@dataclass(frozen=True, eq=False)
class _Values:
    """Of one frame, by row. `mean_covariance` takes the errors of different regions as unrelated."""

    mean: Array
    mean_covariance: Array
    activity: Array
    covariance: Array


class Tabulator:
    """Takes the frames one by one. Without an attenuation map, only their means mean anything."""

    def __init__(self, whole: FrameImage, anatomy: Anatomy, options: ReconOptions, scale: float, frames: int) -> None:
        assert anatomy.regions is not None
        model, regions = whole.likelihood.model, anatomy.regions
        self.options, self.scale, self.fit = options, scale, None
        if model.mumap is not None:
            self.fit = RegionalModel.fitted(
                _likelihood(whole), whole.image, regions, anatomy.movable, not covers_part_of_brain(regions)
            )
            regions = self.fit.basis.regions
        self.anatomy, self.rows = anatomy.following(regions), Rows.of(regions, options.merge, options.reference_region)
        self.tables: list[pd.DataFrame] = []
        self.static, self.pairs, count = frames == 1, None, len(self.rows.names)
        self.covariances = np.zeros((frames, count, count), "f4") if frames * count**2 <= limits.COVARIANCES else None
        if self.fit is not None:
            self.noise, centre_mm = ImageNoise.of(self.rows, self.fit.basis, model.scanner), self.fit.basis.centre_mm
            self.poses = model.poses.composed(translation(-centre_mm), translation(centre_mm))
            activity, covariance = self._activity(self.fit.whole, region_means(whole.image, regions), np.zeros(6))
            self.pairs = asymmetries(self.rows.names, activity, covariance)

    def _activity(self, estimate: Estimate, means: Array, pose_errors_mm: Array) -> tuple[Array, Array]:
        assert self.fit is not None
        activity = self.rows.means(np.where(np.isnan(means), np.nan, estimate.activity))
        covariance = self.rows.covariance(covariance_of(estimate, self.fit, means, pose_errors_mm))
        return activity * self.scale, np.where(
            np.isnan(np.outer(activity, activity)), np.nan, covariance * self.scale**2
        )

    def _pose_errors_mm(self, likelihood: Likelihood) -> Array:
        """A static scan has none, since the labels are placed on that very frame."""
        if self.static or (errors := self.poses.standard_errors) is None:
            return np.zeros(6)
        times_s = likelihood.model.scan.quantile_times_s(likelihood.blocks, TIMES)
        return np.nan_to_num(np.median(replace(self.poses, parameters=errors).at(times_s), axis=0)) * LEVERS_MM

    def _values(self, imaged: FrameImage | None, shown: Volume, live: bool) -> _Values:
        rows, unknown = self.rows, np.full((len(self.rows.members),) * 2, np.nan)
        means = region_means(shown, rows.regions) * (1 if live else np.nan)
        if self.fit is None or imaged is None:
            return _Values(rows.means(means), unknown, rows.means(means) * (np.nan if self.fit is None else 1), unknown)
        estimate = self.fit.whole if self.static else self.fit.estimate(_likelihood(imaged), imaged.image)
        stages = (COARSE_MM, imaged.steps.coarse.updates), (self.options.voxel_mm, imaged.steps.final.updates)
        errors = self.noise.errors(
            estimate, rows.means(means) / self.scale, stages, self.options.psf_mm, self.options.smooth_mm
        )
        related = rows.covariance(np.diag(np.nan_to_num(errors[: len(means)]) ** 2 + 1e-300))
        errors *= self.scale / np.sqrt(np.diag(related))
        plain = region_means(imaged.image, rows.regions) if self.options.smooth_mm else means / self.scale
        found = self._activity(estimate, plain, self._pose_errors_mm(imaged.likelihood))
        return _Values(rows.means(means), related * errors * errors[:, None], *found)

    def add(self, window: Array, imaged: FrameImage | None, shown: Volume, live: bool) -> None:
        """`shown` is the frame as it is written. One in which the scanner was not `live` has no values."""
        rows, values, count = self.rows, self._values(imaged, shown, live), len(self.rows.names)
        columns = {
            "frame_start": window[0],
            "frame_end": window[1],
            "index": [*rows.regions.indices, *[np.nan] * (len(rows.members) - len(rows.regions))],
            "name": rows.names + ["reference"] * rows.reference,
            "volume_ml": rows.volumes_ml,
            "mean": values.mean,
            "mean_se": np.sqrt(np.diag(values.mean_covariance)),
            "activity": values.activity,
            "activity_se": np.sqrt(np.diag(values.covariance)),
        }
        if rows.reference:
            columns["mean_ratio"], columns["mean_ratio_se"] = ratios_to_last(values.mean, values.mean_covariance)
            columns["ratio"], columns["ratio_se"] = ratios_to_last(values.activity, values.covariance)
        if self.covariances is not None:
            self.covariances[len(self.tables)] = values.covariance[:count, :count]
        self.tables.append(pd.DataFrame(columns))

    @property
    def description(self) -> dict[str, Any]:
        """For the image's sidecar."""
        described: dict[str, Any] = {}
        if self.rows.reference:
            described["ReferenceRegions"] = list(compress(self.rows.names, self.rows.members[-1]))
        if self.fit is not None:
            described["RegionalBlurFWHM"] = self.fit.basis.fwhm_mm.round(2).tolist()
        return described

    @property
    def fitted(self) -> Fitted | None:
        if self.fit is None:
            return None
        basis, parts = self.fit.basis, self.fit.pilot * self.scale
        data = (basis.shares @ parts.astype(np.float32)).reshape(basis.grid.shape)
        return Fitted(Volume(data, basis.grid.affine), parts[: len(basis.regions)])

    def result(self, injection_s: float | None, suv_per_unit: float | None) -> Regional:
        table, length = pd.concat(self.tables, ignore_index=True), len(self.rows.members)
        if suv_per_unit is not None:
            for name, source in {"mean_suv": "mean", "suv": "activity"}.items():
                table[name], table[f"{name}_se"] = (table[key] * suv_per_unit for key in (source, f"{source}_se"))
        if injection_s is not None:
            for end in ("start", "end"):
                table[f"{end}_after_injection"] = table[f"frame_{end}"] - injection_s
        named = table.index % length < len(self.rows.names)
        reference = table[~named].drop(columns=["index", *table.filter(like="ratio")]).reset_index(drop=True)
        covariance = None if self.fit is None else self.covariances
        return Regional(
            table[named].reset_index(drop=True), covariance, self.pairs, reference if len(reference) else None
        )
