#!/usr/bin/env python
"""Build a subject as a clinic meets one: a tracer that arrives and washes out, vessels, a neck, a chest, and
restlessness.

Writes, in RAS mm about the isocentre: `labels`, `mumap`, `hardware` and `tissues` as NIfTI; `names.tsv`;
`curves.tsv`, each tissue's true Bq/mL, decay-corrected to the injection, against seconds since it; `blood.tsv`;
`kinetics.tsv`; `pose.tsv`, at 20 Hz on the scan's clock; and `subject.json`. The rate constants are plausible round
numbers, not measurements. `--tracer cylinder` gives a uniform F-18 phantom of 20 cm, for calibration. Scan the
folder with `acquire.py`.
"""

import argparse
import csv
import json
import re
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage, signal
from scipy.spatial.transform import Rotation

ISOTOPES = {"F-18": (6586.2, 0.967), "C-11": (1221.8, 0.998)}  # half-life in s, branching
VOXEL_MM, BODY_ML, BLOOD_SHARE = 1.5, 70_000, 0.04
HEAD_CENTRE_MNI_MM = np.array([0.0, -18.0, 5.0])
OTHER = {"brain": 30001, "scalp": 30002, "bone": 30003, "gland": 30004, "blood": 30005, "chest": 30006}
CSF, WHITE = r"vent(?!ral)|csf|vessel|plexus", r"white|^wm|^cc_|chiasm|hypoint|^brain$"
# Plasma in SUV: a bolus of this height, then two (SUV, per minute) tails. Tissues: K1, k2, k3 per minute, and BP.
TRACERS = {
    "fdg": ("F-18", (140, 3.6, 0.12, 3.5, 0.0104), [
        (CSF, 0.003, 0.1, 0.01, 0), (WHITE, 0.04, 0.11, 0.03, 0), ("stem|pallid|hippoc|amygd", 0.08, 0.13, 0.045, 0),
        ("cerebel|verm", 0.11, 0.14, 0.045, 0), ("scalp|chest", 0.03, 0.15, 0.015, 0), ("bone", 0.01, 0.1, 0.01, 0),
        ("gland", 0.15, 0.4, 0.025, 0), ("", 0.10, 0.13, 0.06, 0)]),
    "raclopride": ("C-11", (200, 5.0, 0.15, 2.7, 0.022), [
        (CSF, 0.005, 0.1, 0, 0), (WHITE, 0.05, 0.11, 0, 0.1), ("putamen", 0.16, 0.32, 0, 3.0),
        ("caudate|accumb", 0.15, 0.3, 0, 2.4),
        ("pallid", 0.12, 0.24, 0, 1.3), ("thalam", 0.16, 0.32, 0, 0.45), ("cerebel|verm", 0.15, 0.3, 0, 0),
        ("scalp|chest", 0.03, 0.06, 0, 0), ("bone", 0.01, 0.05, 0, 0), ("gland", 0.2, 0.12, 0, 0),
        ("", 0.14, 0.28, 0, 0.15)]),
    "amyloid": ("C-11", (150, 2.2, 0.25, 0.35, 0.015), [
        (CSF, 0.01, 0.08, 0, 0), (WHITE + "|stem", 0.11, 0.037, 0, 0.6), ("cerebel|verm", 0.3, 0.1, 0, 0),
        ("front|cingul|precuneus|pariet|putamen|caudate", 0.3, 0.1, 0, 1.0), ("scalp|chest", 0.04, 0.02, 0, 0),
        ("bone", 0.02, 0.03, 0, 0), ("gland", 0.2, 0.06, 0, 0), ("", 0.29, 0.097, 0, 0.4)]),
}  # fmt: skip


def anatomy(atlas):
    """Atlas labels, tissues and attenuation in MNI space, and their affine."""
    shape = np.ceil(np.array([384, 258, 384]) / VOXEL_MM).astype(int)
    affine = np.diag([VOXEL_MM] * 3 + [1.0])
    affine[:3, 3] = np.array([0, -24, -84]) - (shape - 1) / 2 * VOXEL_MM
    labels = ndimage.affine_transform(
        np.asarray(atlas.dataobj, np.int16), np.linalg.inv(atlas.affine) @ affine, output_shape=shape, order=0
    )
    x, y, z = (
        axis * np.float32(VOXEL_MM) + np.float32(start)
        for axis, start in zip(np.indices(shape, np.int16, sparse=True), affine[:3, 3])
    )

    def ellipsoid(centre, radii):
        return sum(((axis - c) / r) ** 2 for axis, c, r in zip((abs(x), y, z), centre, radii)) < 1

    near = tuple(slice(max(s.start - 14, 0), s.stop + 14) for s in ndimage.find_objects((labels > 0).astype("u1"))[0])
    brain, outside_mm = np.zeros(shape, bool), np.full(shape, 99, "f4")
    brain[near] = ndimage.binary_fill_holes(
        ndimage.gaussian_filter((labels[near] > 0).astype("f4"), 4 / VOXEL_MM) > 0.4
    ) | (labels[near] > 0)
    outside_mm[near] = ndimage.distance_transform_edt(~brain[near], sampling=VOXEL_MM)
    head = (
        (outside_mm < 14)
        | ellipsoid((0, 25, -70), (62, 58, 65))
        | ellipsoid((0, -30, -130), (57, 57, 120))
        | ellipsoid((0, 82, -55), (12, 16, 22))
    )
    chest = ellipsoid((0, -38, -275), (190, 105, 105))
    air = (ellipsoid((0, 48, -62), (26, 22, 16)) | ellipsoid((0, 0, -130), (11, 8, 70))) & ~brain
    bone = ((outside_mm > 2) & (outside_mm < 8)) | (ellipsoid((0, -35, -160), (16, 14, 100)) & ~brain)
    gland = (ellipsoid((48, -8, -78), (11, 13, 22)) | ellipsoid((24, 22, -112), (11, 12, 11))) & ~brain
    blood = (
        ellipsoid((25, -6, -120), (3, 3, 85))
        | ellipsoid((35, -16, -130), (5, 5, 85))
        | ((abs(x) < 4) & (outside_mm < 6) & (z > -20) & (y < 30))
    )
    kinds = {"blood": blood & ~brain, "bone": bone, "gland": gland, "brain": brain, "scalp": head, "chest": chest}
    tissues = np.where(
        labels > 0, labels, np.select([air, *kinds.values()], [0, *(OTHER[kind] for kind in kinds)])
    ).astype(np.int16)
    return labels, tissues, np.select([air, bone & ~blood, head | chest], [0, 0.15, 0.096]).astype("f4"), affine


def hardware():
    """A 12-rung coil and a bed plate, in 1/cm."""
    affine = np.diag([2.0, 2.0, 2.0, 1.0])
    affine[:3, 3] = -199, -179, -179
    x, y, z = np.indices((200, 170, 180)) * 2.0 + affine[:3, 3, None, None, None]
    rung = (np.arctan2(y, x) * 6 / np.pi) % 1 < 0.3
    coil = (abs(np.hypot(x, y) - 148) < 6) & (abs(z) < 120) & (rung | (abs(z) > 106))
    return np.select([coil, abs(y + 165) < 4], [0.14, 0.1]).astype("f4"), affine


def curves(tracer, names, rng, times_s):
    """Plasma, each tissue's curve in SUV, and its constants."""
    _, (bolus, fast, fast_rate, slow, slow_rate), table = TRACERS[tracer]
    t, step = np.maximum(times_s - 14, 0) / 60, (times_s[1] - times_s[0]) / 60
    plasma = (
        (bolus * t - fast - slow) * np.exp(-4.13 * t) + fast * np.exp(-fast_rate * t) + slow * np.exp(-slow_rate * t)
    )
    found, constants = {}, {}
    for index, name in names.items():
        k1, k2, k3, bp = next(row[1:] for row in table if re.search(row[0], name.lower()))
        flow, binding = 1 + 0.08 * rng.standard_normal(2)
        k1, k2, k3, bp = constants[index] = k1 * flow, k2 * flow, k3 * binding, bp * binding
        response = k1 * (k3 + k2 * np.exp(-(k2 / (1 + bp) + k3) * times_s / 60)) / (k2 + k3)
        tissue = np.maximum(signal.fftconvolve(plasma, response)[: len(t)] * step, 0)
        share = {"blood": 1, "chest": 0.12}.get(name, BLOOD_SHARE)
        found[index] = (1 - share) * tissue + share * plasma
    return plasma, found, constants


def restless(duration_s, moves_per_min, tremor_mm, rng):
    """A made-up trace: drift, breathing, quick moves of which half come back, and a 4 Hz tremor if asked."""
    times = np.arange(0, duration_s, 0.05)
    size = np.array([1.0, 0.6, 1.4, 0.016, 0.008, 0.016])  # mm and radians, in the proportions of a lying head
    drift = ndimage.gaussian_filter1d(rng.standard_normal((len(times), 6)).cumsum(0), 40, axis=0) * 0.004
    pose = (drift - drift[0]) * size + np.outer(np.sin(2 * np.pi * 0.26 * times), [0, 0.03, 0.12, 0.0008, 0, 0])
    pose[:, 5] += tremor_mm / 90 * np.sin(2 * np.pi * 4.2 * times)
    lasting = np.zeros(6)
    for start in np.sort(rng.uniform(5, duration_s, rng.poisson(moves_per_min * duration_s / 60))):
        move = rng.standard_normal(6) * size * rng.lognormal(0, 0.6) - 0.3 * lasting
        ramp = np.clip((times - start) / rng.uniform(0.2, 1.0), 0, 1)
        if rng.random() < 0.5:
            ramp = ramp - np.clip((times - start - rng.uniform(1.0, 4.0)) / 0.6, 0, 1)
        else:
            lasting += move
        pose += np.outer(ramp**2 * (3 - 2 * ramp), move)
    pivot = np.array([0.0, -70.0, -45.0])
    pose[:, :3] += pivot - Rotation.from_euler("xyz", pose[:, 3:]).apply(pivot)
    return np.c_[times, np.full(len(times), 0.05), pose]


def save(path, values, affine):
    image = nib.Nifti1Image(values, affine)
    image.set_qform(affine, "scanner")
    image.set_sform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    nib.save(image, path)


def write_table(path, header, rows):
    path.write_text(
        "".join(
            "\t".join(f"{v:.7g}" if isinstance(v, float) else str(v) for v in row) + "\n" for row in [header, *rows]
        )
    )


def build(args):
    rng, out = np.random.default_rng(args.seed), args.output
    out.mkdir(parents=True, exist_ok=True)
    times_s = np.arange(0.0, args.start + args.duration + 2)
    suv_bq_ml = args.dose_mbq * 1e6 / BODY_ML
    if args.tracer == "cylinder":
        affine = np.diag([VOXEL_MM] * 3 + [1.0])
        affine[:3, 3] = -104.25
        x, y, z = np.indices((140, 140, 140)) * VOXEL_MM - 104.25
        labels = tissues = ((np.hypot(x, y) < 100) & (abs(z) < 96)).astype(np.int16)
        mumap, names, isotope, found = (0.096 * labels).astype("f4"), {1: "water"}, "F-18", {1: np.ones(len(times_s))}
        poses, shift = np.array([[0.0, args.duration, 0, 0, 0, 0, 0, 0]]), np.zeros(3)
    else:
        labels, tissues, mumap, affine = anatomy(nib.load(args.atlas))
        with Path(args.names).open(newline="") as file:
            rows = csv.DictReader(file, delimiter="\t" if args.names.endswith(".tsv") else ",")
            names = {int(row["index"]): row["name"] for row in rows if int(row["index"]) in set(np.unique(labels)[1:])}
        isotope, shift = TRACERS[args.tracer][0], np.array(args.offset) - HEAD_CENTRE_MNI_MM
        plasma, found, constants = curves(
            args.tracer, names | {index: name for name, index in OTHER.items()}, rng, times_s
        )
        write_table(out / "blood.tsv", ["time", "plasma_radioactivity"], np.c_[times_s, plasma * suv_bq_ml].tolist())
        write_table(
            out / "kinetics.tsv",
            ["index", "name", "K1", "k2", "k3", "BP_ND"],
            [[i, names[i], *map(float, constants[i])] for i in names],
        )
        poses = (
            restless(args.duration, args.moves_per_min, args.tremor_mm, rng)
            if args.moves_per_min
            else np.array([[0.0, args.duration] + [0] * 6])
        )
    affine[:3, 3] += shift
    for name, values in {"labels": labels, "tissues": tissues, "mumap": mumap}.items():
        save(out / f"{name}.nii.gz", values, affine)
    save(out / "hardware.nii.gz", *hardware())
    write_table(out / "names.tsv", ["index", "name"], names.items())
    write_table(
        out / "curves.tsv", ["time", *found], np.c_[times_s, np.array(list(found.values())).T * suv_bq_ml].tolist()
    )
    write_table(
        out / "pose.tsv",
        ["onset", "duration", "trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"],
        poses.tolist(),
    )
    facts = {
        "tracer": args.tracer,
        "isotope": isotope,
        "half_life_s": ISOTOPES[isotope][0],
        "branching": ISOTOPES[isotope][1],
    }
    facts |= {"dose_bq": args.dose_mbq * 1e6, "start_s": args.start, "duration_s": args.duration}
    (out / "subject.json").write_text(json.dumps(facts | {"neck_mm": [-170 + shift[2], -75 + shift[2]]}, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("atlas", help="labels in MNI space")
    parser.add_argument("names", help="table with the columns index and name")
    parser.add_argument("--tracer", choices=[*TRACERS, "cylinder"], default="raclopride")
    parser.add_argument("--dose-mbq", type=float, default=100)
    parser.add_argument("--start", type=int, default=-10, help="of the scan, in s after the injection")
    parser.add_argument("--duration", type=int, default=3600, help="s")
    parser.add_argument("--moves-per-min", type=float, default=0.5, help="0 gives a perfectly still head")
    parser.add_argument("--tremor-mm", type=float, default=0)
    parser.add_argument(
        "--offset", type=float, nargs=3, default=[4, -12, 6], help="of the head from the isocentre, RAS mm"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", type=Path, required=True)
    build(parser.parse_args())
