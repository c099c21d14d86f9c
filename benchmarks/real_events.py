"""The real mMR sample, with the lines of its second half moved by a known pose and binned again."""

import numpy as np

import petlens
from petlens.core.poses import LEVERS_MM, brain_points_mm, displacement_mm, move, to_matrices
from petlens.core.scan import Events
from petlens.io.listmode.mmr_writer import write_mmr
from petlens.tracking.sinograms import centre_of_counts

HALF_S = 0.3065
MOVES = ([3, 4, 0, 0, 0, 4], [2.9, 2.9, -2.9, 2.3, -2.3, 2.3], [0, 3, 4, 4, 0, 0])  # mm and degrees


def moved(scan, events, pose):
    """Lines that now end in a gap or beyond the rings are lost, and none come in from outside."""
    random, block = np.random.default_rng(0), np.repeat(np.arange(len(events.counts)), events.counts)
    late, ends = events.times_s[block] > HALF_S, (events.first, events.second)
    one, other = (move(pose, scan.scanner.positions_mm[end] + random.uniform(-2, 2, (len(end), 3))) for end in ends)
    along = (other - one) / np.hypot(*(other - one).T[:2])[:, None]
    ahead_mm = -(one * along)[:, :2].sum(1)
    half_mm = np.sqrt(np.maximum(335**2 + ahead_mm**2 - (one[:, :2] ** 2).sum(1), 0))
    kept, detectors = np.ones(len(late), bool), []
    for sign, end in zip((-1, 1), ends):
        x, y, z = (one + along * (ahead_mm + sign * half_mm)[:, None]).T
        crystal = np.round(np.arctan2(-x, y) * 252 / np.pi).astype(int) % 504
        ring = np.round(31.5 - z / 4.0625).astype(int)
        kept &= ~late | ((ring >= 0) & (ring < 64) & (crystal % 9 != 0))
        detectors.append(np.where(late, ring * 504 + crystal, end))
    counts = np.bincount(block[kept], minlength=len(events.counts))
    return Events(detectors[0][kept], detectors[1][kept], events.times_s, counts)


def real(bench):
    scan, path = petlens.read_scan(bench.data("mmr/small_listmode_file.l")), bench.work / "moved.l"
    points_mm = brain_points_mm(centre_of_counts(scan, scan.blocks()))
    for given in MOVES:
        truth = np.array([*given[:3], *np.radians(given[3:])])
        events = [moved(scan, scan.read(scan.blocks(), delayed), to_matrices(truth)) for delayed in (False, True)]
        write_mmr(path, [events], scan.acquisition.half_life_s)
        poses = petlens.motion(path, frame_s=HALF_S, reference_s=(0, 0.3)).poses
        errors = poses.parameters[1] - truth
        print(
            f"{given}: largest error {displacement_mm(poses.matrices[1], to_matrices(truth), points_mm):.2f} mm;",
            f"by axis {(errors * LEVERS_MM).round(2)} mm, or {(errors / np.hypot(*poses.standard_errors)).round(1)} SE",
        )
