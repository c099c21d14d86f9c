"""Rigid registration of two volumes, through SimpleITK."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.poses import LEVERS_MM, move
from petlens.core.volume import Volume
from petlens.imaging.resampling import sample

MOST_SAMPLES = 30_000  # voxels. Time goes as their number, and the error hardly falls beyond


def _image(volume: Volume) -> Any:
    """RAS serves as ITK's physical space: nothing is read from or written to a file here."""
    image = sitk.GetImageFromArray(np.ascontiguousarray(volume.data.T))
    image.SetSpacing(volume.grid.voxel_mm.tolist())
    image.SetOrigin(volume.affine[:3, 3].tolist())
    image.SetDirection((volume.affine[:3, :3] / volume.grid.voxel_mm).ravel().tolist())
    return image


def _blurred(volume: Volume, sigma_mm: float) -> Volume:
    data = ndimage.gaussian_filter(volume.data.astype(np.float32), sigma_mm / volume.grid.voxel_mm, mode="nearest")
    return volume.holding(data / (data.std() + np.float32(1e-30)))


def register(
    fixed: Volume,
    moving: Volume,
    mask: Array,
    sigmas_mm: Sequence[float],
    same_contrast: bool,
    start: Array | None = None,
    unfixed: Sequence[int] = (),
    samples: int = MOST_SAMPLES,
) -> Array:
    """The matrix that takes a point of `fixed` to the same anatomy in `moving`, judged at the voxels in `mask`.

    It runs once per blur in `sigmas_mm`, by correlation if the contrast is the same and else by mutual information.
    The pose parameters numbered in `unfixed` stay as in `start`. One thread and fixed samples make it repeatable.
    """
    matrix = np.eye(4) if start is None else start
    voxels = np.argwhere(mask)
    centre_mm = fixed.grid.to_mm(voxels).mean(0)
    transform = sitk.Euler3DTransform()
    transform.SetCenter(centre_mm.tolist())
    transform.SetMatrix(matrix[:3, :3].ravel().tolist(), 1e-4)
    transform.SetTranslation((move(matrix, centre_mm[None])[0] - centre_mm).tolist())
    voxels = np.random.default_rng(0).permutation(voxels)
    for level, sigma_mm in enumerate(sigmas_mm):
        chosen = np.zeros(mask.shape, np.uint8)
        chosen[tuple(voxels[: samples // 4 ** (len(sigmas_mm) - 1 - level) + 1500].T)] = 1
        method = sitk.ImageRegistrationMethod()
        method.SetNumberOfThreads(1)
        method.SetNumberOfWorkUnits(1)
        if same_contrast:
            method.SetMetricAsCorrelation()
        else:
            method.SetMetricAsMattesMutualInformation(32)
        method.SetMetricFixedMask(_image(fixed.holding(chosen)))
        method.MetricUseFixedImageGradientFilterOff()
        method.MetricUseMovingImageGradientFilterOff()
        method.SetInterpolator(sitk.sitkLinear)
        last = level == len(sigmas_mm) - 1
        step_mm = float(np.clip(sigma_mm / 1.5, 0.5, 4))
        method.SetOptimizerAsRegularStepGradientDescent(step_mm, 0.01 if last else 0.1, 100, 0.6, 1e-12)
        method.SetOptimizerScales((LEVERS_MM[::-1] ** 2 * (0.4, 0.4, 0.4, 1, 1, 1)).tolist())
        method.SetOptimizerWeights([float(parameter not in unfixed) for parameter in (3, 4, 5, 0, 1, 2)])
        method.SetInitialTransform(transform, inPlace=True)
        try:
            method.Execute(_image(_blurred(fixed, sigma_mm)), _image(_blurred(moving, sigma_mm)))
        except RuntimeError as error:
            raise InputError("two images that must be aligned do not overlap") from error
    matrix = np.eye(4)
    matrix[:3, :3] = np.reshape(transform.GetMatrix(), (3, 3))
    matrix[:3, 3] = transform.TransformPoint((0.0, 0.0, 0.0))
    return matrix


def correlation(fixed: Volume, moving: Volume, mask: Array, matrix: Array) -> float:
    """Pearson's, over the voxels of `fixed` in `mask`."""
    one, other = fixed.data[mask].astype(float), sample(moving, move(matrix, fixed.grid.to_mm(np.argwhere(mask))))
    one, other = one - one.mean(), other - other.mean()
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) + 1e-300))
