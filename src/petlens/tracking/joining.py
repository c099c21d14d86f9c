"""Poses from MR, joined to the tracker's as further measurements."""

from dataclasses import replace

import numpy as np

from petlens.core.poses import LEVERS_MM, Poses
from petlens.tracking.clock import reference_change
from petlens.tracking.regression import during
from petlens.tracking.tracker import Track

LEAST_ERROR_MM = 0.1  # no registration of MR volumes does better


def join(track: Track, smoothed: Poses, given: Poses) -> Track:
    """The track in the given poses' reference position, with them added. Their error is read from the disagreement."""
    given, smoothed = track.about_centre(given), track.about_centre(smoothed)
    edges_s = np.append(smoothed.onset_s, smoothed.onset_s[-1] + smoothed.duration_s[-1])
    assert smoothed.tracked is not None
    seen = during(edges_s, smoothed.tracked[:, None], given)[:, 0] > 0.5
    seen |= not seen.any()
    change = reference_change(during(edges_s, smoothed.parameters, given[seen]), given.parameters[seen])
    measured, smoothed = (poses.composed(np.eye(4), change) for poses in (track.measured, smoothed))
    assert measured.covariance is not None and measured.tracked is not None
    apart = np.abs(during(edges_s, smoothed.parameters, given) - given.parameters)
    error = np.maximum(1.5 * np.median(apart[seen], axis=0), LEAST_ERROR_MM / LEVERS_MM)
    information = np.linalg.inv(measured.covariance) * measured.tracked[:, None, None]
    pull = (information @ measured.parameters[..., None])[..., 0]
    known = measured.tracked.copy()
    for row in range(len(given)):
        start_s, stop_s = given.onset_s[row], given.onset_s[row] + max(given.duration_s[row], 1e-3)
        overlap_s = np.maximum(np.minimum(edges_s[1:], stop_s) - np.maximum(edges_s[:-1], start_s), 0)
        frames = np.flatnonzero(overlap_s)
        if len(frames) == 0:
            continue
        # A row is a mean over its frames, so it moves them together and leaves the motion within it alone.
        spanned = smoothed.parameters[frames]
        within = spanned - np.average(spanned, axis=0, weights=overlap_s[frames])
        variance = error**2 + within.var(0) + np.maximum(apart[row] - 3 * error, 0) ** 2 * seen[row]
        weights = overlap_s[frames, None] / max(stop_s - start_s, 1e-3) / variance
        information[frames] += weights[:, None] * np.eye(6)
        pull[frames] += weights * (given.parameters[row] + within)
        known[frames] |= overlap_s[frames] > measured.duration_s[frames] / 2
    covariance = np.linalg.inv(information + 1e-9 * np.eye(6))
    joined = replace(measured, parameters=(covariance @ pull[..., None])[..., 0], covariance=covariance, tracked=known)
    return replace(track, measured=joined)
