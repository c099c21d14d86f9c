"""A series of poses, with its files and page."""

from dataclasses import asdict, dataclass, field
from functools import partial

import numpy as np
import pandas as pd

from petlens.core.compute import Array
from petlens.core.poses import Poses
from petlens.core.volume import Grid, Volume
from petlens.io.outputs.folder import Stage, Writer
from petlens.io.poses.pose_table import pose_frame, write_pose_table
from petlens.io.poses.realignments import write_fsl, write_itk
from petlens.io.poses.yrt import write_yrt
from petlens.io.tables.delimited import write_table
from petlens.report.content import Section
from petlens.tracking.movements import Movements
from petlens.workflows.arguments.options import MotionOptions
from petlens.workflows.results.base import Result


@dataclass(eq=False)
class MotionResult(Result):
    """The head's pose throughout the scan.

    Attributes:
        poses: rows that cover the scan. The tracker's differ in length, unless `frame_s` was given.
        method: the one that was used.
        given: the given or MR poses that fall in the scan, if any.
        leave_one_out_mm: for a regression, its MMD at given poses that it was not trained on.
        unfixed: the pose parameters that the object's shape cannot fix, such as the turns of a sphere. They are zero.
    """

    command = "motion"
    title = "Head motion"
    poses: Poses
    method: str
    points_mm: Array
    given: Poses | None = None
    leave_one_out_mm: float | None = None
    reference: Volume | None = None
    unfixed: list[str] = field(default_factory=list)
    options: MotionOptions = field(default_factory=MotionOptions)
    file_to_ras: Array = field(default_factory=lambda: np.eye(4))  # from the list-mode file's own axes
    zero_s: float = 0.0  # time 0 on that file's own clock

    @property
    def table(self) -> pd.DataFrame:
        """The content of pose.tsv."""
        return pose_frame(self.poses)

    @property
    def movements(self) -> Movements:
        return Movements(self.poses, self.points_mm)

    def _stages(self) -> list[Stage]:
        movements, grid = self.movements, Grid.centred((64, 64, 64), 4.0, np.zeros(3))
        reference = self.reference or Volume(np.zeros(grid.shape, np.uint8), grid.affine)
        files: dict[str, Writer] = {
            "pose.tsv": partial(write_pose_table, poses=self.poses),
            "movements.tsv": partial(write_table, table=movements.table()),
            "pose_itk.tfm": partial(write_itk, poses=self.poses),
            "pose_fsl.mat": partial(write_fsl, poses=self.poses, reference=reference),
            "pose_yrt.csv": partial(write_yrt, poses=self.poses, file_to_ras=self.file_to_ras, zero_s=self.zero_s),
        }
        if self.given is not None:
            files["mr_pose.tsv" if self.reference else "given_pose.tsv"] = partial(write_pose_table, poses=self.given)
        summary = {
            "method": self.method,
            "mean_displacement_mm": movements.mean_displacement_mm,
            "max_displacement_mm": float(movements.displacement_mm.max()),
            "blur_mm": movements.blur_mm,
            "needs_correction": movements.needs_correction,
            "leave_one_out_mm": self.leave_one_out_mm,
            "unfixed": self.unfixed,
            "points_mm": self.points_mm.round(3),
        }
        return [Stage("motion", self.sources, asdict(self.options), files, summary)]

    def _describe(self) -> list[Section]:
        from petlens.report.motion import motion_section

        section = motion_section(
            self.movements,
            self.given,
            self.reference is not None,
            self.method,
            self.options.surrogate,
            self.options.regression_frame_s,
        )
        if self.unfixed:
            section.verdict += (
                f" The object's shape cannot fix {', '.join(self.unfixed)}, so no such motion was measured."
            )
        if self.leave_one_out_mm is not None:
            section.text.append(f"The leave-one-out error at the given poses is {self.leave_one_out_mm:.2f} mm.")
        section.notes, section.facts = self.remarks, self.facts
        return [section]
