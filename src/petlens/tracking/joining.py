"""Poses from MR, joined to the tracker's as further measurements."""

from dataclasses import replace

import numpy as np

from petlens.core.poses import LEVERS_MM, Poses
from petlens.core.volume import SIGMA_PER_MAD
from petlens.tracking.clock import reference_change
from petlens.tracking.regression import during
from petlens.tracking.tracker import Track

OUTLIER_ERRORS = 3.0  # a given pose that is further than this from the track is doubted by the excess
LEAST_ERROR_MM = 0.1  # no registration of MR volumes does better


def join(track: Track, path: Poses, given: Poses) -> Track:
    """The track in the given poses' reference position, with them added. Their error is read from the disagreement.

    The `path` is the smoothed track. The given poses are about the isocentre.
    """
    given, edges_s = track.about_centre(given), path.edges_s
    assert path.tracked is not None
    seen = during(edges_s, path.tracked[:, None], given)[:, 0] > 0.5
    seen |= not seen.any()
    change = reference_change(during(edges_s, path.parameters, given[seen]), given.parameters[seen])
    measured, path = (poses.composed(np.eye(4), change) for poses in (track.measured, path))
    assert measured.covariance is not None and measured.tracked is not None
    apart = np.abs(during(edges_s, path.parameters, given) - given.parameters)
    error = np.maximum(SIGMA_PER_MAD * np.median(apart[seen], axis=0), LEAST_ERROR_MM / LEVERS_MM)
    information = np.linalg.inv(measured.covariance) * measured.tracked[:, None, None]
    pull, own = (information @ measured.parameters[..., None])[..., 0], information.copy()
    known, stops_s = measured.tracked.copy(), given.onset_s + given.duration_s.clip(1e-3)
    for row, (start_s, stop_s) in enumerate(zip(given.onset_s, stops_s)):
        ticks = np.arange(
            max(np.searchsorted(edges_s, start_s, "right") - 1, 0), min(np.searchsorted(edges_s, stop_s), len(path))
        )
        if len(ticks) == 0:
            continue
        # A row is a mean over its ticks, so it moves them together and leaves the motion within it alone.
        overlap_s = np.minimum(edges_s[ticks + 1], stop_s) - np.maximum(edges_s[ticks], start_s)
        within = path.parameters[ticks] - np.average(path.parameters[ticks], axis=0, weights=overlap_s)
        variance = error**2 + within.var(0) + np.maximum(apart[row] - OUTLIER_ERRORS * error, 0) ** 2 * seen[row]
        weights = overlap_s[:, None] / (stop_s - start_s) / variance
        information[ticks] += weights[:, None] * np.eye(6)
        pull[ticks] += weights * (given.parameters[row] + within)
        known[ticks] |= overlap_s > measured.duration_s[ticks] / 2
    covariance = np.linalg.inv(information + 1e-9 * np.eye(6))
    joined = replace(measured, parameters=(covariance @ pull[..., None])[..., 0], covariance=covariance, tracked=known)
    share = np.einsum("nij,nji->n", covariance, own)[:, None] / 6  # the given poses are free of the tracker's offsets
    offsets = replace(track.offsets, courses=track.offsets.courses * share)
    return replace(track, measured=joined, offsets=offsets, unfixed=[])
