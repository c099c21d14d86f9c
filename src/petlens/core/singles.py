"""The rates at which single photons were counted, as a scan records them from time to time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from petlens.core.compute import Array

MOST_TOTALS, MOST_AVERAGED = 4000, 64  # samples that are read for the course in time, and for the mean of a window


@dataclass(frozen=True, eq=False)
class Singles:
    """`read(k)` gives every detector's counts per second in the sample whose middle is at `times_s[k]`."""

    times_s: Array
    read: Callable[[int], Array]

    @cached_property
    def _totals(self) -> tuple[Array, Array]:
        rows = np.arange(len(self.times_s))[:: len(self.times_s) // MOST_TOTALS + 1]
        return self.times_s[rows], np.array([self.read(row).sum(dtype=float) for row in rows])

    def total_cps(self, times_s: Array) -> Array:
        """The rate in the whole scanner, at any times."""
        return np.interp(times_s, *self._totals)

    def mean_cps(self, start_s: float, stop_s: float) -> Array:
        """Each detector's rate over a window, or nearest to it. Samples count by their rate, as the events do."""
        apart_s = np.maximum(np.maximum(start_s - self.times_s, self.times_s - stop_s), 0)
        near = np.flatnonzero(apart_s == apart_s.min())
        rates = np.array([self.read(row) for row in near[:: len(near) // MOST_AVERAGED + 1]])
        return np.average(rates, axis=0, weights=rates.sum(1) + 1e-9)
