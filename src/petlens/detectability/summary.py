"""One figure for many regions: which of them count, and their median."""

import numpy as np
import pandas as pd

from petlens.core.compute import Array
from petlens.core.regions import Regions
from petlens.core.tissues import GREY, UNKNOWN

# The columns of regions.tsv, by how their names begin, that are not about a subregion;
OF_WHOLE_REGIONS = ("region_", "effect_", "bias_", "measur", "standard_", "subjects_", "enough_", "volume_", "uptake")
# and those in which a region that the scanner sees has no value only if no amount would do.
UNBOUNDED = ("subjects_", "dose_needed", "measure_dose", "detectable_", "region_detectable", "hidden_contrast")


def in_headlines(regions: Regions, tissues: list[str], active: Array) -> Array:
    """The active grey matter; failing that, whatever is active; failing that, every region."""
    grey = active & np.isin(tissues, (*GREY, UNKNOWN)) & ["unknown" not in name.lower() for name in regions.names]
    return grey if grey.any() else active if active.any() else np.ones(len(regions), bool)


def summarised(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["in_headlines"] == 1]


def typical(table: pd.DataFrame, column: str) -> float:
    """The median size over the `summarised` regions that have such a figure. Subjects are rounded up.

    A need that nothing would meet counts as the largest of all. If the median is one of those, it is NaN.
    """
    rows = summarised(table)
    sizes = rows[column].abs()
    if column.startswith(UNBOUNDED):
        sizes = sizes.fillna(np.inf)[
            rows["information" if column.startswith(OF_WHOLE_REGIONS) else "sub_information"] > 0
        ]
    if not sizes.count() or np.isinf(middle := float(np.median(sizes.dropna()))):
        return np.nan
    return float(np.ceil(middle)) if column.startswith("subjects_") else middle
