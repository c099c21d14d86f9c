"""The Fisher information of many patterns of activity, and of a small ball at every point, in one pass."""

from dataclasses import dataclass

import numpy as np

from petlens.core.compute import Array, on_gpu, stream
from petlens.core.poses import move
from petlens.core.volume import Grid
from petlens.detectability import sums
from petlens.detectability.counts import CountModel, Direction
from petlens.detectability.footprints import Footprint, cloud, footprints
from petlens.imaging.balls import ball, ball_radius_mm, convolve

DIRECTIONS_PER_TASK = 4


@dataclass(frozen=True, eq=False)
class Patterns:
    """Shapes on one grid, each with a mean of 1 over its voxels. The first `regions` are whole regions.

    With `poses`, matrices and the share of the time spent at each, every shape is smeared over them.
    """

    grid: Grid
    voxels: list[Array]
    shapes: list[Array]
    uptakes: Array
    regions: int
    poses: tuple[Array, Array] | None = None


@dataclass(frozen=True, eq=False)
class PatternSums:
    """All per prompt. A pattern times its uptake is a change of 100%.

    `fisher[i, j]` is pᵢᵀ I pⱼ, left at zero between two different subregions. `spectra` is from `sums.add_spectra`.
    `shadow` is the pattern's squared projection, summed over lines, and `counted` the same weighted by the chance
    of a true count. `randoms` is their share of the counts, as the pattern's information weights its bins. `ball` is
    the information of a ball of unit activity at each of the points asked for.
    """

    fisher: Array
    spectra: Array
    shadow: Array
    counted: Array
    randoms: Array
    ball: Array

    def of_patterns(self, rows: Array) -> "PatternSums":
        sums = self.spectra[rows], self.shadow[rows], self.counted[rows], self.randoms[rows]
        return PatternSums(self.fisher[np.ix_(rows, rows)], *sums, self.ball)


def _ball_cloud(volume_ml: float) -> tuple[Grid, Array]:
    voxel_mm = ball_radius_mm(volume_ml) / 16
    shares = ball(volume_ml, voxel_mm)
    grid = Grid.centred(shares.shape, voxel_mm, np.zeros(3))
    return grid, cloud(grid, np.argwhere(shares), shares[shares > 0], 1.0)


def _smeared(points: Array, matrices: Array, shares: Array) -> Array:
    moved = [np.vstack([move(matrix, points[:3].T).T, share * points[3]]) for matrix, share in zip(matrices, shares)]
    return np.ascontiguousarray(np.hstack(moved), np.float32)


@dataclass(frozen=True, eq=False)
class _Pass:
    """`clouds` holds every pattern's points end to end, from `starts` on, and `ball` is a ball's footprint."""

    model: CountModel
    patterns: Patterns
    clouds: Array
    starts: Array
    points_mm: Array
    ball: Footprint

    def __call__(self, directions: list[Direction]) -> list[Array]:
        count = len(self.patterns.voxels)
        totals: list[Array] = [
            np.zeros((count, count), np.float32),
            np.zeros((count, sums.SPECTRUM_BINS, 2)),
            np.zeros((count, 3)),
            np.zeros(self.points_mm.shape[1]),
        ]
        for direction in directions:
            self._add(direction, *totals)
        return totals

    def _add(self, direction: Direction, fisher: Array, spectra: Array, squares: Array, balls: Array) -> None:
        expected, axes = self.model.expect(direction), self.model.axes(direction)
        counts = expected.counts
        floor = np.float32(1e-7) * counts.values.max() + np.float32(1e-30)
        ratio, random = (each / np.maximum(counts.values, floor) for each in (expected.gain, expected.randoms))
        weight = expected.gain * ratio
        values, boxes = footprints(
            self.clouds, self.starts, axes, self.model.taps(self.patterns.grid), self.model.tof_taps
        )
        boxes[:, 1:4] -= counts.corner
        if (boxes[:, 1:4] < 0).any() or (boxes[:, 1:4] + boxes[:, 4:] > weight.shape).any():
            raise ValueError("a pattern reaches beyond the span that the count model covers")
        if on_gpu():
            from petlens.detectability.cuda import add_products
        else:
            from petlens.detectability.sums import add_products
        add_products(values, boxes, weight, self.patterns.regions, fisher)
        sums.add_spectra(values, boxes, self.patterns.uptakes, expected.gain, ratio, random, spectra, squares)
        if len(balls):
            # Entry n of the full correlation is the ball centred at n - (its last index + its corner).
            corner = counts.corner - (self.ball.corner + self.ball.values.shape - 1)
            table = convolve(weight, self.ball.values[::-1, ::-1, ::-1] ** 2)
            sums.add_samples(table, corner, axes, self.points_mm, balls)


def information(model: CountModel, patterns: Patterns, points_mm: Array, ball_ml: float) -> PatternSums:
    """pᵢᵀ I pⱼ = Σ gain² fᵢ fⱼ / λ₀ over all directions and pixels, for footprints f. `points_mm` is (n, 3)."""
    clouds = [cloud(patterns.grid, *pair, model.pixel_mm) for pair in zip(patterns.voxels, patterns.shapes)]
    if patterns.poses is not None:
        clouds = [_smeared(points, *patterns.poses) for points in clouds]
    (grid, points), starts = _ball_cloud(ball_ml), np.cumsum([0, *map(np.size, clouds)])
    ball = model.project(points, model.taps(grid), model.axes(Direction(0.4, 0.1)))  # any that misses the voxels' axes
    work = _Pass(
        model, patterns, np.concatenate(clouds, axis=None), starts, np.ascontiguousarray(points_mm.T, "f4"), ball
    )
    assert model.scales  # made once, before the threads ask
    tasks = [
        model.directions[n : n + DIRECTIONS_PER_TASK] for n in range(0, len(model.directions), DIRECTIONS_PER_TASK)
    ]
    totals = [total.astype(float) for total in work([])]
    for parts in stream(work, tasks, "Fisher information"):
        for total, part in zip(totals, parts):
            total += part
    upper, spectra, squares, balls = totals
    upper += np.triu(upper, 1).T
    shadow, counted, random = squares.T
    randoms = random / (spectra[..., 1].sum(1) + 1e-300)
    return PatternSums(upper, spectra, shadow / len(model.directions), counted, randoms, np.maximum(balls, 0))
