"""How far honest inputs stay below each guard's limit, and how far wrong ones pass it, on reference scans.

Every figure is a strain: the guard's measure over its limit, so that an input is refused above 1.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from bench import atlas
from scipy import ndimage
from subjects import ATLASES, DESIGN, SUBJECTS, UNSEEN, scanned

import petlens
from petlens.core.compute import without_blas_threads
from petlens.core.poses import Poses, about, brain_points_mm, displacement_mm, move, to_matrices, to_parameters
from petlens.core.regions import Regions
from petlens.core.volume import WATER_PER_CM
from petlens.imaging.levels import filled_by_slice
from petlens.io.images.nifti import read_nifti
from petlens.io.images.volumes import as_labels, read_image
from petlens.judging.labels import examine_labels
from petlens.judging.mumap import examine_mumap
from petlens.judging.orientation import Ends, examine_orientation
from petlens.judging.poses import compare, measure
from petlens.judging.skin import Emission
from petlens.judging.verdict import INPUTS, Judge
from petlens.model.field import survey
from petlens.workflows.steps.corrections import Supplied, corrections_for

ROW_S = 0.05
WRONG_SHAPES = {"10% larger": (1.1, 1.1, 1.1), "upside down": (1, 1, -1), "back to front": (-1, -1, 1)}
HARMLESS_MM = 1.0  # wrong poses that are this near the true ones, as those of a still head are, need no refusal


class Trial:
    """One scan, with its true inputs."""

    def __init__(self, bench, name):
        self.bench, self.subject, (folder, path) = bench, SUBJECTS[name], scanned(bench, name)
        self.scan, self.random = petlens.read_scan(path), np.random.default_rng(self.subject.seed)
        self.poses = petlens.PoseFile(folder / "pose.tsv").read()
        self.mumap, self.hardware = (read_nifti(folder / f"{each}.nii.gz") for each in ("mumap", "hardware"))
        self.labels = as_labels(read_image(folder / "labels.nii.gz"))
        self.centre_mm = self.labels.holding(self.labels.data > 0).centroid_mm()
        self.points_mm = brain_points_mm(self.centre_mm)

    def error_mm(self, poses):
        """The root mean square over the counts and the brain's surface, whatever the reference position."""
        times_s = self.scan.quantile_times_s(self.scan.blocks(), 500)
        given, true = (to_matrices(each.at(times_s)) for each in (poses, self.poses))
        points_mm = move(np.linalg.inv(given) @ true, self.points_mm)
        return float(np.sqrt(points_mm.var(0).sum(-1).mean()))

    def with_error(self, smooth_s):
        """The true poses with an error of 1 mm, which changes over about `smooth_s`."""
        onset_s = np.arange(0, self.scan.duration_s, ROW_S)
        true = Poses(onset_s, np.full(len(onset_s), ROW_S), self.poses.at(onset_s + ROW_S / 2))
        noise = ndimage.gaussian_filter1d(self.random.normal(size=true.parameters.shape), smooth_s / ROW_S, axis=0)
        noise = (noise - noise.mean(0)) / noise.std(0) * [1, 1, 1, 1 / 53, 1 / 53, 1 / 53] / np.sqrt(6)

        def erring(scale):
            matrices = true.matrices @ about(to_matrices(scale * noise), self.centre_mm)
            return replace(true, parameters=to_parameters(matrices))

        return erring(1 / self.error_mm(erring(1)))

    def displacement(self):
        """20 mm in a random direction, and a turn of 3°."""
        shift, turn = (each / np.linalg.norm(each) for each in self.random.normal(size=(2, 3)))
        return about(to_matrices([*20 * shift, *np.radians(3) * turn]), self.centre_mm)

    def apart_mm(self, placed, true):
        return float(displacement_mm(placed.affine @ np.linalg.inv(true.affine), np.eye(4), self.points_mm))

    def stretched(self, volume, *factors):
        return volume.moved(about(np.diag([*factors, 1.0]), self.centre_mm))

    def without_skull(self):
        """Water in place of bone and of the air within the head, as in a map made from Dixon MR."""
        body = filled_by_slice(self.mumap.data > 0)
        return self.mumap.holding(body * np.float32(WATER_PER_CM))

    def other_atlas(self):
        other = {"oasis": "desikan", "desikan": "oasis"}[self.subject.head]
        return as_labels(read_image(atlas(ATLASES[other])[0]))


def _poses(trial):
    true, measured = (
        trial.poses,
        measure(petlens.SystemModel.of(trial.scan, hardware=trial.hardware), trial.scan.blocks()),
    )
    if measured is None:
        return
    honest = {"true": true, "1 mm of jitter": trial.with_error(0.3), "1 mm of drift": trial.with_error(10)}
    wrong = {
        "inverted": replace(true, parameters=to_parameters(np.linalg.inv(true.matrices))),
        "in degrees": replace(true, parameters=true.parameters * ([1] * 3 + [180 / np.pi] * 3)),
        "in LPS": replace(true, parameters=true.parameters * [-1, -1, 1, -1, -1, 1]),
        "15 s late": replace(true, onset_s=true.onset_s + 15),
        "run backwards": replace(true, parameters=true.parameters[::-1]),
        "all zero": Poses.still(trial.scan.duration_s),
    }
    for case, poses in (honest | wrong).items():
        if case in honest or trial.error_mm(poses) > HARMLESS_MM:
            yield "poses", case, case in honest, compare(poses, measured).strain, trial.error_mm(poses)


def _maps(trial):
    scan, supplied = trial.scan, Supplied(trial.poses, tracked=True)
    model = petlens.SystemModel.of(scan, hardware=trial.hardware)
    corrections = corrections_for(model, supplied, (0, scan.duration_s), Judge(list(INPUTS)))
    surveyed = survey(corrections.model, scan.blocks())
    ends, flipped = Ends.of(surveyed), Ends.of(surveyed.holding(surveyed.data[::-1, :, ::-1]))
    yield "orientation", "true", True, examine_orientation(ends, "HFS").strain, None
    yield "orientation", "feet first", False, examine_orientation(flipped, "FFS").strain, None
    emission = Emission.of(corrections.model, scan.blocks())
    maps = {"true": trial.mumap, "displaced": trial.mumap.moved(trial.displacement())}
    for case, mumap in (maps | {case: trial.stretched(trial.mumap, *by) for case, by in WRONG_SHAPES.items()}).items():
        verdict, used, _ = examine_mumap(emission, mumap, np.eye(4), ends.shows_skin, True)
        yield "mumap", case, case in maps, verdict.strain, trial.apart_mm(used, trial.mumap) if case in maps else None


def _together(trial):
    """`recon` itself, with every input as imperfect as an honest one may be; then other labels on its image."""
    result = petlens.recon(
        trial.scan,
        trial.with_error(1),
        mumap=trial.without_skull().moved(trial.displacement()),
        hardware=trial.hardware,
        labels=trial.other_atlas(),
        voxel_mm=3,
        iterations=1,
        trust=list(INPUTS),
    )
    left_mm = {"mumap": trial.apart_mm(result.mumap, trial.mumap)}
    for guard in INPUTS:
        yield guard, "all imperfect at once", True, result.strains.get(guard), left_mm.get(guard)
    verdict, used = examine_labels(result.image, Regions(trial.labels.moved(trial.displacement())), True)
    yield "labels", "displaced", True, verdict.strain, trial.apart_mm(used.labels, trial.labels)
    for case, factors in WRONG_SHAPES.items():
        verdict, _ = examine_labels(result.image, Regions(trial.stretched(trial.labels, *factors)), True)
        yield "labels", case, False, verdict.strain, None


@without_blas_threads
def strains_of(bench, name, parts=(_poses, _maps, _together)):
    trial = Trial(bench, name)
    rows = [row for part in parts for row in part(trial)]
    table = pd.DataFrame(rows, columns=["guard", "case", "honest", "strain", "error_mm"])
    return table.astype({"strain": float, "error_mm": float}).assign(scan=name, prompts=trial.scan.prompts.sum())


def summary(table):
    groups = table.assign(refused=table["strain"] > 1).groupby(["guard", "honest", "case"], sort=True)
    return groups.agg(
        scans=("scan", "size"),
        tested=("strain", "count"),
        refused=("refused", "sum"),
        least=("strain", "min"),
        median=("strain", "median"),
        most=("strain", "max"),
        median_mm=("error_mm", "median"),
        most_mm=("error_mm", "max"),
    ).round(2)


def guards(bench, names=UNSEEN):
    table = pd.concat(strains_of(bench, name) for name in names)
    table.to_csv(bench.work / "guards.tsv", sep="\t", index=False)
    print(summary(table).to_string())
    print("Wrongly decided:", table[table["honest"] == (table["strain"] > 1)].round(2).to_string(), sep="\n")


def guards_design(bench):
    """The scans on which the limits were set."""
    guards(bench, DESIGN)
