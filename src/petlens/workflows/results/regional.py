"""Regional values, and the files that hold them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from petlens.core.compute import Array
from petlens.core.volume import Volume
from petlens.io.outputs.folder import Writer
from petlens.io.outputs.kinetics import TIMES, kinetic_files
from petlens.io.tables.delimited import write_table

COVARIANCE = "regional_covariance.npy"


@dataclass(frozen=True, eq=False)
class Fitted:
    """The whole head's activity over all frames, with no blur, and each region's own. Neither is ever negative."""

    activity: Volume
    uptakes: Array


@dataclass(frozen=True, eq=False)
class Regional:
    """The numbers of each region.

    Attributes:
        table: the content of regional.tsv, with a row per frame and region.
        covariance: (frames, regions, regions): that of `activity`, in the order of a frame's rows. It is None without
            an attenuation map, or if it would hold over 100 million numbers.
        asymmetry: a row per left-right pair, over all frames together; None without an attenuation map.
        reference: the reference region's own row for each frame, if one was named.
    """

    table: pd.DataFrame
    covariance: Array | None
    asymmetry: pd.DataFrame | None
    reference: pd.DataFrame | None

    def curves(self, column: str = "activity") -> pd.DataFrame:
        """One column of `table`, with a row per frame and a column per region, as in tacs.tsv."""
        names = list(self.table["name"].unique())
        times_s, values = self.table[TIMES].to_numpy()[:: len(names)], self.table[column].to_numpy()
        return pd.DataFrame(np.column_stack([times_s, values.reshape(-1, len(names))]), columns=[*TIMES, *names])

    def files(self, sidecar: Mapping[str, Any]) -> dict[str, Writer]:
        tables = {"regional.tsv": self.table, "asymmetry.tsv": self.asymmetry, "reference.tsv": self.reference}
        files: dict[str, Writer] = {
            name: partial(write_table, table=each) for name, each in tables.items() if each is not None
        }
        if self.covariance is not None:
            files[COVARIANCE] = partial(np.save, arr=self.covariance)
        if self.asymmetry is not None:
            kinetics = kinetic_files(self.curves, self.table.drop_duplicates("name"), self.reference, sidecar)
            files |= {f"kinetics/{name}": writer for name, writer in kinetics.items()}
        return files
