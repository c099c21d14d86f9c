"""A site's first day: the axes from a vendor's image or from a map, and the ways out to other programs."""

import json
from dataclasses import replace

import numpy as np
import pytest

import petlens
from petlens.core import isotopes
from petlens.core.poses import to_matrices
from petlens.core.scan import Acquisition
from petlens.imaging.resampling import resample, smooth
from petlens.io.images.concentrations import as_concentration
from petlens.io.images.nifti import read_nifti, write_nifti
from petlens.io.images.volumes import read_image
from petlens.io.interfile import Header
from petlens.io.site_file import read_site
from petlens.workflows.arguments.inputs import Inputs

SPOT_MM = np.array([-28.0, 10.0, 20.0])


@pytest.fixture(scope="module")
def marked(still, tmp_path_factory):
    """A head that lies 9 mm to the right, with a hot ball on its left: the scan, the activity and the map."""
    aside = to_matrices(np.array([9.0, 0, 0, 0, 0, 0]))
    activity, mumap = (read_nifti(still / f"{name}.nii.gz").moved(aside) for name in ("activity", "mumap"))
    near = np.linalg.norm(activity.grid.coordinates_mm() - SPOT_MM[:, None, None, None], axis=0) < 14
    activity = activity.holding(np.where(near, 2 * activity.data.max(), activity.data))
    made = petlens.simulate(activity=activity, mumap=mumap, still=True, duration_s=4, prompts_per_s=200e3)
    return petlens.read_scan(made.save(tmp_path_factory.mktemp("marked")) / "scan.l"), activity, mumap


def stored_as(scan, axes):
    """The scan as a reader that assumes LPS would give it, if its file had other axes."""
    wrong = petlens.Axes("LPS").to_ras() @ np.linalg.inv(axes.to_ras())
    return replace(scan, scanner=scan.scanner.moved(wrong), axes_from=None)


def hottest_mm(image):
    soft = smooth(image, 12)
    return soft.holding(soft.data > 0.85 * soft.data.max()).centroid_mm()


@pytest.mark.long
def test_the_vendors_image_gives_the_axes_and_the_scale(marked, tmp_path):
    scan, activity, mumap = marked
    plain = petlens.recon(scan, mumap=mumap, voxel_mm=4).image
    vendor = smooth(activity, 6)
    vendor = vendor.holding(vendor.data * 7 * plain.data.sum() / resample(vendor, plain.grid).data.sum())
    stored = stored_as(scan, petlens.Axes("RPI", 11, (0, 0, 6)))
    site = read_site(petlens.calibrate(stored, image=vendor, mumap=mumap).save(tmp_path) / "site.toml")
    assert (site.axes.letters, site.axes.turn_deg) == ("RPI", pytest.approx(11, abs=1))
    np.testing.assert_allclose(site.axes.offset_mm, (0, 0, 6), atol=1.5)
    assert site.calibration == pytest.approx(7, rel=0.04)
    assert petlens.load(tmp_path).margin > 5
    np.testing.assert_allclose(hottest_mm(petlens.recon(stored, site=site, voxel_mm=6).image), SPOT_MM, atol=3)


@pytest.mark.long
def test_a_map_settles_the_axes_only_if_the_head_is_off_centre(marked, still):
    scan, _, mumap = marked
    settled = Inputs().scan(stored_as(scan, petlens.Axes("RAS")), mumap=mumap)
    np.testing.assert_allclose(settled.scanner.positions_mm, scan.scanner.positions_mm, atol=1e-3)
    with pytest.raises(petlens.InputError, match="does not settle"):
        Inputs().scan(replace(petlens.read_scan(still / "scan.l"), axes_from=None), mumap=still / "mumap.nii.gz")


def test_a_first_site_file_still_opens(tmp_path):
    (tmp_path / "a").write_text(
        'format_version = 1\nscanner = "mmr"\ndetectors = 32256\nnorm = true\ncalibration = 3.5'
    )
    assert read_site(tmp_path / "a") == petlens.Site("mmr", 32256, True, 3.5)


def test_the_export_expects_its_own_prompts_by_stirs_formulas(marked, tmp_path):
    """STIR's line is (s cos φ + a sin φ, s sin φ − a cos φ, m − a tan θ), in axes that are opposite to RAS."""
    scan, activity, mumap = marked
    folder = petlens.export(scan, mumap=mumap, voxel_mm=4).save(tmp_path)
    header = Header.read(folder / "prompts.hs")
    segments, views, offsets = (int(header.number(f"matrix size[{axis}]")) for axis in (4, 3, 1))
    prompts, divisors, additive = (
        np.fromfile(folder / f"{name}.s", "<f4").reshape(segments, views, -1, offsets)[:, 5::12]
        for name in ("prompts", "multiplicative", "additive")
    )
    segment, view, plane, offset = np.indices(prompts.shape) - np.reshape(prompts.shape, (4, 1, 1, 1, 1)) // 2
    angle = (5 + 12 * (view - view.min())) * np.pi / views
    slope = 25 * segment * header.number("distance between rings") / header.number("inner ring diameter")
    middles = np.array([4 * offset * np.cos(angle), 4 * offset * np.sin(angle), 4 * plane]).reshape(3, -1).T
    halves = 300 * np.array([np.sin(angle), -np.cos(angle), -slope]).reshape(3, -1).T
    image = resample(smooth(activity, 6), petlens.load(folder).layout.grid)
    lines = petlens.line_projector(image.grid, -(middles - halves), -(middles + halves))
    trues, background = (lines @ image.data.ravel()).reshape(prompts.shape) / divisors, additive / divisors
    expected = background + trues * (prompts.sum() - background.sum()) / trues.sum()
    assert background.sum() / prompts.sum() == pytest.approx(0.33, abs=0.06)
    for summed in ((0, 2), (1, 3)):  # the misfit, in Poisson variances
        assert (
            np.mean(((prompts - expected).sum(summed) ** 2 / (expected.sum(summed) + 1))[expected.sum(summed) > 20]) < 3
        )
    gains = [np.sum(prompts * np.log((expected + 0.01) / (np.flip(expected, axis) + 0.01))) for axis in (0, 2, 3)]
    assert min(gains) > 50, gains  # in log likelihood, over the same with its segments, planes or offsets reversed
    assert np.abs(read_image(folder / "mumap.hv").volume.centroid_mm() - mumap.centroid_mm())[:2].max() < 1


def test_yrt_poses_undo_the_motion_in_the_files_own_axes_and_clock(still, tmp_path):
    scan = replace(petlens.read_scan(still / "scan.l"), zero_ms=5000)
    rows = "5000, 1,0,0,0, 0,1,0,0, 0,0,1,0, 0\n6000, 1,0,0,2, 0,1,0,0, 0,0,1,-3, 0\n"
    (tmp_path / "in.csv").write_text(rows)
    poses = petlens.PoseFile(tmp_path / "in.csv").read(scan)
    assert (poses.onset_s.tolist(), poses.duration_s.tolist()) == ([0, 1], [1, 2])
    np.testing.assert_allclose(poses.parameters[1], [2, 0, 3, 0, 0, 0], atol=1e-9)  # undone by 2 mm to the left
    turning = replace(poses, parameters=np.random.default_rng(0).normal(0, 0.05, (2, 6)))
    made = petlens.MotionResult(turning, "nearest", np.eye(3), file_to_ras=scan.file_to_ras, zero_s=5)
    again = petlens.PoseFile(made.save(tmp_path / "out") / "pose_yrt.csv").read(scan)
    np.testing.assert_allclose(again.parameters, turning.parameters, atol=1e-6)


@pytest.mark.parametrize(
    ("sidecar", "start_s", "expected"),
    [
        ({"DecayCorrection": "ADMIN"}, 0, 0.5),
        ({"DecayCorrection": "START"}, 0, 1),
        ({"DecayCorrection": "START", "SeriesTime": "102000"}, 1200, 2),
        ({"DecayCorrection": "START", "SeriesTime": "100000"}, 1200, 1),
        ({"DecayCorrection": "START", "ImageDecayCorrectionTime": 2400}, 2400, 4),
        ({"DecayCorrection": "START"}, 1200, "clocks do not say"),
        ({"DecayCorrection": "NONE"}, 0, "not corrected for decay"),
    ],
)
def test_the_vendors_image_is_brought_to_the_scans_time_zero(tmp_path, sidecar, start_s, expected):
    """The half-life is 20 minutes, the scan starts at 10:00, and the injection is 20 minutes before."""
    write_nifti(path := tmp_path / "pet.nii", petlens.Volume(np.ones((4, 4, 4), "f4"), np.eye(4)))
    path.with_suffix(".json").write_text(json.dumps({"Units": "Bq/mL", **sidecar}))
    study = Acquisition(replace(isotopes.chosen("C-11"), half_life_s=1200), injection_s=-1200, start_local_s=36000)
    if isinstance(expected, str):
        with pytest.raises(petlens.InputError, match=expected):
            as_concentration(read_image(path), study, start_s)
    else:
        assert as_concentration(read_image(path), study, start_s).data == pytest.approx(expected)
