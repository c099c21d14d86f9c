"""Subjects with kinetics, a neck, a chest and a coil, scanned on demand by the independent reference scanner."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from bench import atlas

from petlens.io.images.nifti import read_nifti

ATLASES = {"oasis": "neuromorphometrics", "desikan": "desikan_killiany"}
HOUR_FRAMES = "8x15,4x30,6x60,10x300"


@dataclass(frozen=True)
class Subject:
    """`start_s` counts from the injection, and `offset_mm` is the head's place about the isocentre."""

    tracer: str
    dose_mbq: float
    start_s: int
    duration_s: int
    moves_per_min: float
    seed: int = 0
    head: str = "oasis"
    scanner: str = "mmr"
    offset_mm: tuple[float, float, float] = (4, -12, 6)
    tremor_mm: float = 0


def _varied(count, seed, heads):
    """Every tracer in turn: at arrival, early and late; from 0.3 to 10 million prompts; still to very restless."""
    random = np.random.default_rng(seed)
    for number in range(count):
        tracer = ("fdg", "raclopride", "amyloid")[number % 3]
        start_s = (2700, 1500, 300, -10)[number // 3 % 4]
        duration_s = int(random.choice([60, 90, 120]))
        left = 0.5 ** (max(start_s, 0) / (6586 if tracer == "fdg" else 1222))
        prompts = np.exp(random.uniform(np.log(3e5), np.log(1e7)))
        yield Subject(
            tracer,
            round(float(prompts / duration_s / left / (2500 if tracer == "fdg" else 1900)), 1),
            start_s,
            duration_s,
            float(random.choice([0, 1, 4, 10])),
            seed + number,
            heads[number % 5 % len(heads)],
            str(random.choice(["mmr"] * 5 + ["signa", "signa", "vision", "hrrt"])),
            tuple(np.round(random.uniform(-1, 1, 3) * (20, 25, 25)).tolist()),
        )


NAMED = {
    "brief": Subject("fdg", 150, 2700, 40, 6),
    "cylinder": Subject("cylinder", 210, 0, 25, 0),
    "arrival": Subject("raclopride", 100, -10, 300, 0.5),
    "hour": Subject("raclopride", 20, -10, 3600, 0.5),
}
NAMED["tremor"] = replace(NAMED["brief"], tremor_mm=1)
# The same studies with other seeds, heads and places. They played no part in the tracker's design.
OTHER = {
    "brief_unseen": replace(NAMED["brief"], seed=81, head="desikan", offset_mm=(-6, -4, -3)),
    "tremor_unseen": replace(NAMED["tremor"], seed=82, head="desikan", offset_mm=(-6, -4, -3)),
    "arrival_unseen": replace(NAMED["arrival"], seed=83, head="desikan", offset_mm=(7, -18, 0)),
    "arrival_still": replace(NAMED["arrival"], seed=84, head="desikan", moves_per_min=0),
    "arrival_amyloid": replace(NAMED["arrival"], seed=85, head="desikan", tracer="amyloid"),
    "arrival_fdg": replace(NAMED["arrival"], seed=86, head="desikan", tracer="fdg", offset_mm=(-3, -8, 10)),
    "hour_unseen": replace(NAMED["hour"], seed=87, head="desikan", offset_mm=(0, -15, 2)),
}
DESIGN = {f"design{number:02}": subject for number, subject in enumerate(_varied(12, 100, ["oasis"]))}
HEADS_UNSEEN = ["desikan", "desikan", "oasis"]  # the second played a part in the design, with other seeds
UNSEEN = {f"unseen{number:02}": subject for number, subject in enumerate(_varied(36, 500, HEADS_UNSEEN))}
SUBJECTS = NAMED | OTHER | DESIGN | UNSEEN


def scanned(bench, name, subject=None) -> tuple[Path, Path]:
    """The subject's folder, and its scan."""
    subject, folder = subject or SUBJECTS[name], bench.work / "subjects" / name
    if not (folder / "subject.json").exists():
        options = ["--tracer", subject.tracer, "--dose-mbq", subject.dose_mbq, "--start", subject.start_s]
        options += ["--duration", subject.duration_s, "--moves-per-min", subject.moves_per_min]
        options += ["--seed", subject.seed, "--offset", *subject.offset_mm, "--tremor-mm", subject.tremor_mm]
        bench.reference("subject.py", *atlas(ATLASES[subject.head]), *options, "-o", folder)
    prefix = folder / subject.scanner
    if not prefix.with_suffix(".counts.tsv").exists():
        bench.reference("acquire.py", folder, "--scanner", subject.scanner, "--seed", subject.seed, "-o", prefix)
    return folder, prefix.with_suffix(".l.hdr" if subject.scanner == "mmr" else ".petsird")


def true_levels(folder, start_s=0, stop_s=None):
    """Each tissue's mean Bq/mL over a window of the scan, as its counts weight it; decay-corrected to the injection."""
    facts, curves = json.loads((folder / "subject.json").read_text()), pd.read_csv(folder / "curves.tsv", sep="\t")
    since_s = np.linspace(start_s, stop_s or facts["duration_s"], 401)[1::2] + facts["start_s"]
    weights = 0.5 ** (since_s / facts["half_life_s"])
    return {
        int(index): np.average(np.interp(since_s, curves["time"], curves[index], left=0), weights=weights)
        for index in curves.columns[1:]
    }


def true_activity(folder, *window_s):
    tissues, levels = read_nifti(folder / "tissues.nii.gz"), true_levels(folder, *window_s)
    table = np.zeros(tissues.data.max() + 1, "f4")
    table[list(levels)] = list(levels.values())
    return tissues.holding(table[tissues.data])


def maps_of(folder):
    return {name: folder / f"{name}.nii.gz" for name in ("mumap", "hardware")}
