"""A scan with its motion undone and its corrections made, for another program to reconstruct."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from petlens.core.compute import Array, without_blas_threads
from petlens.core.errors import InputError, check_range
from petlens.core.volume import Grid, Volume
from petlens.imaging.resampling import resample
from petlens.io.outputs import stir
from petlens.io.outputs.folder import Stage, Writer
from petlens.judging.verdict import Judge
from petlens.model.field import image_grid
from petlens.model.likelihood import Likelihood
from petlens.model.scatter_fit import ROUGH_MM, with_scatter
from petlens.model.sinograms import Sinograms
from petlens.model.system import SystemModel
from petlens.operators.histogram import WIDEST_BOX
from petlens.report.content import Section, count_text
from petlens.report.methods import corrections
from petlens.workflows.arguments.inputs import ImageLike, Inputs, NormLike, PosesLike, ScanLike, SiteLike
from petlens.workflows.arguments.options import ReconOptions
from petlens.workflows.arguments.windows import windows_of
from petlens.workflows.info import scan_line
from petlens.workflows.recon import check_together
from petlens.workflows.results.base import Result
from petlens.workflows.results.sidecar import UNCALIBRATED
from petlens.workflows.steps.anatomy import Anatomy
from petlens.workflows.steps.corrections import Supplied, corrections_for

TABLES = "prompts", "multiplicative", "additive"
UNSEEN = np.float32(1e20)  # STIR divides by its factors, so this one stands for an efficiency of 0
MARGIN_CELLS = 4  # beyond the head, for those at the edge, which are left empty


@dataclass(eq=False)
class ExportResult(Result):
    """Sinograms whose mean prompts are (line integral + `additive`) / `multiplicative`, as STIR has it.

    Attributes:
        layout: their `shape`, as (views, slopes, offsets, heights), and the `grid` of the images.
        tables: `prompts`, `multiplicative` and `additive`. Line integrals are in `unit` times voxels. A loaded result
            leaves these in their files.
        mumap: the head's attenuation in 1/cm, as it was placed, or None.
        unit: that of an image made from them.
    """

    command = "export"
    title = "Export for STIR and SIRF"
    layout: stir.SinogramLayout
    tables: dict[str, Array]
    mumap: Volume | None
    unit: str
    settings: dict[str, Any] = field(default_factory=dict)
    start: Volume | None = None
    blur_mm: tuple[float, float] = (0.0, 0.0)

    def _stages(self) -> list[Stage]:
        files: dict[str, Writer] = {
            f"{name}.hs": partial(self.layout.write, table=self.tables[name]) for name in TABLES
        }
        images = {"start.hv": self.start, "mumap.hv": self.mumap}
        files |= {name: partial(stir.write_image, image=image) for name, image in images.items() if image is not None}
        files["osem.par"] = partial(stir.write_parameters, across_mm=self.blur_mm[0], along_mm=self.blur_mm[1])
        return [Stage("export", self.sources, self.settings, files, {"unit": self.unit, "layout": vars(self.layout)})]

    def _describe(self) -> list[Section]:
        views, segments, offsets, planes = self.layout.shape
        verdict = (
            f"The sinograms hold the {count_text(self.tables['prompts'].sum(dtype=float))} prompts that pass near the "
            f"head. Run OSMAPOSL osem.par in their folder for an image in {self.unit}."
        )
        text = [
            f"They have {segments} segments, {views} views, {planes} planes and {offsets} evenly spaced offsets, on a "
            "made-up scanner in which the head lies still. Each prompt is shared between neighbouring bins. The "
            "multiplicative term already holds the attenuation."
        ]
        methods = f"Prompts were binned into sinograms for STIR, without time of flight. {corrections(self.facts)}"
        return [Section("Export", verdict, text, notes=self.remarks, facts=self.facts, methods=methods)]


def _sinograms(model: SystemModel, blocks: Array, voxel_mm: float, scale: float) -> tuple[Any, ...]:
    """The layout, the tables, an even image to start from and the binning's blur.

    `scale` is the image's unit per that of the model."""
    head = image_grid(model, voxel_mm)
    half_mm = head.voxel_mm * head.shape / 2
    reach_mm = np.hypot(*head.centre_mm[:2]) + half_mm[:2].max(), abs(head.centre_mm[2]) + half_mm[2]
    side, length = 2 * (np.ceil(np.array(reach_mm) / voxel_mm).astype(int) + MARGIN_CELLS) + 1
    cells = Sinograms(model, blocks, Grid.centred((side, side, length), voxel_mm, np.zeros(3)))
    prompts, trues, background = cells.tables()
    trues *= np.float32(voxel_mm / scale)
    multiplicative = np.divide(1, trues, out=np.full_like(trues, UNSEEN), where=trues * UNSEEN > 1)
    background *= multiplicative * (multiplicative < UNSEEN)
    layout = stir.SinogramLayout(cells.lines.shape, cells.lines.slope_step, voxel_mm)
    assert model.activity is not None
    start = resample(model.activity, layout.grid)
    coarse = Likelihood(model, blocks, image_grid(model, ROUGH_MM))
    inside = resample(Volume(coarse.seen, coarse.grid.affine), layout.grid).data > 0.5
    even = inside * np.float32(scale * start.data[inside].mean())
    return layout, dict(zip(TABLES, (prompts, multiplicative, background))), start.holding(even), cells.blur_mm


@without_blas_threads
def export(
    scan: ScanLike,
    poses: PosesLike | None = None,
    *,
    to: str = "stir",
    mumap: ImageLike | None = None,
    hardware: ImageLike | None = None,
    norm: NormLike | None = None,
    site: SiteLike | None = None,
    voxel_mm: float = ReconOptions.voxel_mm,
    start_s: float | None = None,
    stop_s: float | None = None,
    reference_s: tuple[float, float] | None = None,
    align_mumap: bool = True,
    trust: Sequence[str] = (),
) -> ExportResult:
    """Bin a window's prompts in the reference position, with all that `recon` would correct them for.

    Args:
        scan: any file of the scan, a loaded one, or a folder that also holds the norm and the attenuation maps.
        poses: the motion to undo.
        to: `stir`, which also serves SIRF.
        mumap: the head's attenuation in 1/cm.
        hardware: the attenuation of the bed and coils.
        norm: the vendor's norm file.
        site: site.toml or its folder, for the scanner's axes and for Bq/mL.
        voxel_mm: the width of a bin, and of a voxel.
        start_s: the start of the window.
        stop_s: its end.
        reference_s: (start, stop) of the window whose mean position is the reference.
        align_mumap: register the attenuation map to the head.
        trust: inputs to use even if the events contradict them, as in `recon`.
    """
    if to.lower() != "stir":
        raise InputError(f"`to` must be stir, which also serves SIRF; not {to!r}")
    inputs, judge = Inputs(), Judge.trusting(trust)
    scan = inputs.scan(scan, site, mumap)
    check_range("voxel_mm", voxel_mm, max(round(float(scan.scanner.lattice_mm[2]) / WIDEST_BOX + 0.05, 1), 1), 4)
    (start_s, stop_s), model = windows_of(scan, start_s, stop_s)[0].tolist(), inputs.model(scan, norm, hardware)
    supplied = Supplied(inputs.motion_to_undo(scan, poses, reference_s), inputs.mumap(scan, mumap), align_mumap)
    calibration = inputs.calibration(model, supplied.mumap, None)
    check_together(
        scan, supplied.mumap, Anatomy(), ReconOptions(start_s=start_s, stop_s=stop_s, calibration=calibration)
    )
    made, blocks = corrections_for(model, supplied, (start_s, stop_s), judge), scan.blocks(start_s, stop_s)
    model = with_scatter(made.model.during(start_s, stop_s), blocks)
    calibration = calibration or model.calibration
    layout, tables, start, blur_mm = _sinograms(model, blocks, voxel_mm, (calibration or 1) / (model.calibration or 1))
    settings = {"to": "stir", "voxel_mm": voxel_mm, "start_s": start_s, "stop_s": stop_s, "reference_s": reference_s}
    return ExportResult(
        layout,
        tables,
        model.mumap and resample(model.mumap, layout.grid),
        UNCALIBRATED if calibration is None else "Bq/mL",
        settings | {"calibration": calibration, "align_mumap": align_mumap, "trust": judge.trusted},
        start,
        blur_mm,
        remarks=made.notes + judge.notes,
        facts={"Scan": scan_line(scan), **made.facts, **judge.facts},
        sources=inputs.sources,
    )
