"""The experiment of Gillman et al. 2020: train on every d-th pose of a dense series, and score against all of it."""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from petlens.core.compute import Array
from petlens.core.poses import Poses, displacement_mm
from petlens.tracking.regression import PUBLISHED, Samples, during, mmd_mm
from petlens.tracking.safe import safe, steady_components
from petlens.tracking.sinograms import ShortFrames

DECIMATIONS = range(10, 31)
METHODS = (*PUBLISHED, "safe")
HIGH_MOTION_MM = 1.0  # the paper's line between its two groups


def trials(frames: ShortFrames, truth: Poses, points_mm: Array) -> pd.DataFrame:
    """A row per d, with each method's MMD in mm."""
    components, steady = (
        Samples(truth.middle_s, during(frames.edges_s, signals, truth))
        for signals in (frames.principal_components(), steady_components(frames))
    )
    runs = [(estimator, components) for estimator in PUBLISHED.values()] + [(safe, steady)]
    scores = [
        [
            mmd_mm(estimator(samples[::d], truth.parameters[::d], samples), truth.parameters, points_mm)
            for estimator, samples in runs
        ]
        for d in DECIMATIONS
    ]
    furthest_mm = displacement_mm(truth.matrices, truth.matrices[0], points_mm).max()
    table = pd.DataFrame(scores, columns=METHODS)
    return table.assign(
        d=list(DECIMATIONS),
        furthest_mm=furthest_mm,
        group="high motion" if furthest_mm > HIGH_MOTION_MM else "low motion",
    )


def groups(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {**dict(sorted(table.groupby("group"), reverse=True)), "all": table}


def summary(table: pd.DataFrame) -> pd.DataFrame:
    rows = [
        {"group": name, "series": part["series"].nunique(), **part[list(METHODS)].mean()}
        for name, part in groups(table).items()
    ]
    return pd.DataFrame(rows)


def wilcoxon_tests(table: pd.DataFrame) -> pd.DataFrame:
    """Signed-rank tests between every two methods, pairing by series and d as the paper does."""
    rows = []
    for name, part in groups(table).items():
        for one, other in combinations(METHODS, 2):
            differences = (part[one] - part[other]).to_numpy()
            p = stats.wilcoxon(differences).pvalue if differences.any() else np.nan
            rows.append(
                {"group": name, "method": one, "against": other, "median_difference_mm": np.median(differences), "p": p}
            )
    return pd.DataFrame(rows)
