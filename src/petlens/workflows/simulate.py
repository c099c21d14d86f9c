"""A simulated scan of a moving head, and the demonstration that runs on one."""

import tempfile
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from petlens.core import limits
from petlens.core.compute import without_blas_threads
from petlens.core.errors import InputError, check_range
from petlens.core.isotopes import F18
from petlens.core.poses import Poses
from petlens.core.regions import Regions
from petlens.core.scanner import Scanner, is_barrel
from petlens.core.volume import Volume
from petlens.io.images.nifti import write_nifti
from petlens.io.listmode.mmr_writer import write_mmr
from petlens.io.listmode.petsird_writer import write_petsird
from petlens.io.outputs.folder import Saved, Sources, Stage, Writer, save_stages
from petlens.io.poses.pose_table import write_pose_table
from petlens.io.scanner_file import read_scanner
from petlens.io.scans import read_scan
from petlens.io.tables.delimited import write_table
from petlens.io.text import PathLike
from petlens.simulation import studies
from petlens.simulation.emission import SimulatedScan, Simulator
from petlens.simulation.head import restless_poses, synthetic_head
from petlens.workflows.arguments.inputs import ImageLike, Inputs, PosesLike

if TYPE_CHECKING:
    from petlens.workflows.run import RunResult

SCAN_NAMES = {"mmr": "scan.l", "petsird": "scan.petsird"}

DEMO_PROMPTS_PER_S = 60e3  # a fifth of a clinical rate: enough to track, and quick to simulate


@dataclass(eq=False)
class Simulation:
    """A scan that is drawn as it is saved, so that it may be of any length.

    Attributes:
        poses: the true motion.
        activity: the true activity; in the receptor study, each region's peak.
        mumap: the true attenuation. A folder holds these two only for the synthetic head.
        regions: the synthetic head's labels, if that head was used.
        t1: that head's T1, for a study.
    """

    poses: Poses
    activity: Volume | None
    mumap: Volume | None
    regions: Regions | None
    format: str
    simulator: Simulator | None = None
    sources: Sources = field(default_factory=dict)
    saved: Saved | None = None
    t1: Volume | None = None

    @property
    def scan_name(self) -> str:
        """The file to open after `save`."""
        return "scan.l.hdr" if self.format == "mmr" else SCAN_NAMES[self.format]

    def write_scan(self, path: Path) -> None:
        assert self.simulator is not None
        if self.format == "mmr":
            write_mmr(path, self.simulator.batches(), F18.half_life_s)
        else:
            write_petsird(path, self.simulator.scanner, self.simulator.batches())

    def save(self, directory: PathLike) -> Path:
        """Write the scan, true_pose.tsv, and the synthetic head's images and names."""
        if self.saved is not None:
            return self.saved.copy_to(directory, "simulate")
        assert self.simulator and self.activity and self.mumap
        files: dict[str, Writer] = {
            SCAN_NAMES[self.format]: self.write_scan,
            "true_pose.tsv": partial(write_pose_table, poses=self.poses),
        }
        if self.regions is not None:
            images = {"activity": self.activity, "mumap": self.mumap, "labels": self.regions.labels}
            files |= {f"{name}.nii.gz": partial(write_nifti, volume=volume) for name, volume in images.items()}
            if self.t1 is not None:
                files["t1.nii.gz"] = partial(write_nifti, volume=self.t1.holding(self.t1.data.astype("f4")))
            files["names.tsv"] = partial(
                write_table, table=pd.DataFrame({"index": self.regions.indices, "name": self.regions.names})
            )
        settings = asdict(self.simulator.protocol) | {"scanner": self.simulator.scanner.name, "format": self.format}
        return save_stages(
            directory, "simulate", [Stage("simulate", self.sources, settings, files, scan_file=SCAN_NAMES[self.format])]
        )


def _writable(source: PathLike | Scanner) -> Scanner:
    """The scanner that a reader of the simulated file will find."""
    scanner = source if isinstance(source, Scanner) else read_scanner(source)
    if is_barrel(scanner.normals) and abs(middle_mm := sum(scanner.axial_range_mm) / 2) > 0.05:
        raise InputError(
            f"the isocentre is midway along a barrel, but the middle of `scanner` is at z = {middle_mm:g} mm"
        )
    return replace(scanner, coincident=np.ones_like(scanner.coincident))


@without_blas_threads
def simulate(
    *,
    activity: ImageLike | None = None,
    mumap: ImageLike | None = None,
    poses: PosesLike | None = None,
    still: bool = False,
    duration_s: float = 60.0,
    prompts_per_s: float = 150_000.0,
    scatter_fraction: float = 0.25,
    randoms_fraction: float = 0.2,
    scanner: PathLike | Scanner = "mmr",
    format: str | None = None,
    seed: int = 0,
    study: str | None = None,
) -> Simulation:
    """Simulate an F-18 list-mode scan of a moving head.

    Args:
        activity: the head to scan. Without it, a synthetic head with named regions.
        mumap: that head's attenuation in 1/cm. Without it, nothing attenuates.
        poses: the motion. Without it, a made-up restless trace.
        still: no motion at all.
        duration_s: the length of the scan.
        prompts_per_s: the rate at the start.
        scatter_fraction: of the prompts that are not random.
        randoms_fraction: of the prompts.
        scanner: a built-in scanner's name, a TOML file, or a `Scanner`, all of whose modules are put in coincidence.
        format: `mmr` or `petsird`. The default is `mmr` for that scanner and `petsird` for any other.
        seed: the same seed gives the same events.
        study: for the synthetic head: `epilepsy`, whose left hippocampus and temporal cortex are 25% low; or
            `receptor`, whose ligand comes at time 0 and runs an hour's course within the scan.
    """
    check_range("duration_s", duration_s, 0.001, limits.DURATION_S)
    check_range("prompts_per_s", prompts_per_s, 1, 2e7)
    check_range("scatter_fraction", scatter_fraction, 0, 0.95)
    check_range("randoms_fraction", randoms_fraction, 0, 0.99)
    check_range("seed", seed, 0, 2**63)
    is_mmr, inputs = not isinstance(scanner, Scanner) and str(scanner).lower() == "mmr", Inputs()
    format = format or ("mmr" if is_mmr else "petsird")
    if format not in SCAN_NAMES or (format == "mmr" and not is_mmr):
        raise InputError("`format` must be petsird, or mmr with the scanner mmr")
    if mumap is not None and activity is None:
        raise InputError("`mumap` needs `activity`")
    if still and poses is not None:
        raise InputError("give `still` or `poses`, not both")
    if study not in (None, "epilepsy", "receptor") or (study and activity is not None):
        raise InputError("`study` must be epilepsy or receptor, and does not go with `activity`")
    kinetics = t1 = None
    if activity is None:
        t1 = studies.t1_of(head := synthetic_head())
        head = studies.with_focus(head) if study == "epilepsy" else head
        head, kinetics = studies.with_receptors(head, duration_s) if study == "receptor" else (head, None)
        volume, attenuation, regions = head.activity, head.mumap, head.regions
    else:
        volume, regions = inputs.activity("activity", activity), None
        attenuation = inputs.attenuation("mumap", mumap) or volume.holding(0 * volume.data)
    trace = (
        Poses.still(duration_s) if still else restless_poses(duration_s) if poses is None else inputs.poses(None, poses)
    )
    protocol = SimulatedScan(duration_s, prompts_per_s, scatter_fraction, randoms_fraction, seed)
    simulator = replace(Simulator.of(_writable(scanner), volume, attenuation, trace, protocol), kinetics=kinetics)
    return Simulation(trace, volume, attenuation, regions, format, simulator, inputs.sources, t1=t1 if study else None)


@without_blas_threads
def demo() -> "RunResult":
    """Simulate a short scan of a restless synthetic head, and do all that `run` does with it."""
    from petlens.workflows.run import run

    simulation = simulate(duration_s=20.0, prompts_per_s=DEMO_PROMPTS_PER_S)
    with tempfile.TemporaryDirectory() as folder:
        simulation.write_scan(Path(folder, "scan.l"))
        scan = read_scan(Path(folder, "scan.l"))
        scan.notes.append("This scan is simulated, from a synthetic head and a made-up trace.")
        result = run(
            scan,
            mumap=simulation.mumap,
            labels=simulation.regions,
            align_mumap=False,
            align_labels=False,
            voxel_mm=3.0,
            iterations=1,
            reference_s=(0.0, 5.0),
            directions=112,
        )
    for part in (result.motion, result.recon, result.detect):
        part.sources = {"scan": []}
    return result
