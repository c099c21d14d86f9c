"""An image against its data, frame by frame. A static image is one frame."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from petlens.auditing.candidate import Placement
from petlens.auditing.scores import VOXEL_MM, Audit, audit_image, sharp_attenuation
from petlens.core.compute import Array, progress
from petlens.core.errors import InputError
from petlens.core.volume import Volume
from petlens.imaging.resampling import resample
from petlens.model.field import image_grid
from petlens.model.scatter_fit import with_scatter
from petlens.model.system import SystemModel
from petlens.reconstruction.frames import COARSE_MM, reconstruct_window

OWN_PROMPTS = 3e7  # the scan's own image only places the one that is tested, and weights the events
LEAST_COUNTS = 1e5  # less the randoms. With fewer, a score is far from normal, and only an error of 300% would show


@dataclass(frozen=True, eq=False)
class SeriesFindings:
    """All frames together. `image` is the one with the highest score, as it was placed."""

    findings: pd.DataFrame
    frames: pd.DataFrame
    spots: list[dict[str, Any]]
    z: Volume
    image: Volume
    threshold: float
    inflation: float
    spread: float


def _own_image(model: SystemModel, blocks: Array) -> Volume:
    coarse, *_ = reconstruct_window(model, model.scan.sample(blocks, OWN_PROMPTS), image_grid(model, COARSE_MM), 0)
    return resample(coarse, image_grid(model, VOXEL_MM))


@dataclass(frozen=True, eq=False)
class Series:
    """`whole` and `own` are the model and the image of all frames together, by which the tested ones are placed."""

    whole: SystemModel
    own: Volume
    placement: Placement
    windows: Array
    frames: dict[int, Volume]  # those with enough counts, by their number

    @classmethod
    def of(cls, model: SystemModel, windows: Array, image: Volume) -> "Series":
        scan, data = model.scan, image.data.reshape(*image.grid.shape, -1)
        blocks = [scan.blocks(*window) for window in windows]
        counts = np.array([scan.prompts_in(each) - model.randoms_in(each) for each in blocks])
        if not len(tested := np.flatnonzero(counts >= LEAST_COUNTS)):
            raise InputError(f"no frame holds the {LEAST_COUNTS:,.0f} prompts, beyond its randoms, that a test needs")
        if not (sums := data.sum((0, 1, 2), float))[tested].all():
            blank = tested[sums[tested].argmin()]
            raise InputError(
                f"frame {blank + 1} of the image is blank, though the scan has {counts[blank]:,.0f} counts in it"
            )
        whole = with_scatter(model.during(windows[0, 0], windows[-1, 1]), together := np.concatenate(blocks))
        own, shares = _own_image(whole, together), counts.clip(0) / np.where(sums > 0, sums, np.inf)
        placement = Placement.of(image.holding(data @ (shares / shares.max()).astype(np.float32)), own, counts.sum())
        return cls(whole, own, placement, windows, {int(n): image.holding(data[..., n]) for n in tested})

    def _audits(self, ball_ml: float) -> Iterator[tuple[int, Audit]]:
        static, attenuation = len(self.windows) == 1, sharp_attenuation(self.whole)
        for number, image in progress(self.frames.items(), len(self.frames), None if static else "Frames"):
            model, own, blocks = self.whole, self.own, self.whole.scan.blocks(*self.windows[number])
            if not static:
                model = with_scatter(model.during(*self.windows[number]), blocks, self.whole)
                own = _own_image(model, blocks)
            model = replace(model, attenuation=attenuation)
            yield number, audit_image(model, own, blocks, image, self.placement, ball_ml, len(self.frames))

    def audited(self, ball_ml: float, spots: Sequence[Volume], contrast: float) -> SeriesFindings:
        """`spots` are masks to give a verdict on, for an error of `contrast`."""
        scan, z = self.whole.scan, np.zeros((*self.own.grid.shape, len(self.windows)), np.float32)
        frames = pd.DataFrame(self.windows, columns=["frame_start", "frame_end"])
        frames = frames.assign(prompts=[scan.prompts_in(scan.blocks(*each)) for each in self.windows], ball_ml=ball_ml)
        findings, verdicts, highest = [], [], -1.0
        for number, test in self._audits(ball_ml):
            when = frames.loc[number, ["frame_start", "frame_end"]].to_dict()
            findings.append(test.findings().assign(**when))
            frames.loc[number, ["findings", "findable", "findable_mostly"]] = len(findings[-1]), *test.findable
            verdicts += [
                dict(zip("xyz", spot.centroid_mm().round(2).tolist())) | asdict(test.judge(spot, contrast)) | when
                for spot in spots
            ]
            z[..., number] = test.z_map().data
            if (score := float(np.abs(z[..., number]).max())) > highest:
                highest, shown = score, (test.placed, test.threshold, test.inflation, test.spread)
            del test  # its tables, before the next frame's come
        table = pd.concat(findings).sort_values("z_score", key=np.abs, ascending=False, ignore_index=True)
        return SeriesFindings(table, frames, verdicts, self.own.holding(z if len(frames) > 1 else z[..., 0]), *shown)
