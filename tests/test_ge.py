"""GE's lists and norms, all made up; and formats that are refused by name."""

from dataclasses import replace

import ge_makers as ge
import numpy as np
import pytest
from makers import SECRETS, copy_of

import petlens
from petlens.cli import main
from petlens.io.scans import read_norm
from petlens.judging.events import examine_norm, tof_is_reversed
from petlens.workflows.arguments.inputs import Inputs

pytest.importorskip("h5py", reason="needs the extra for GE lists")
SINGLES = 2000 * np.random.default_rng(0).uniform(0.8, 1.2, (45, 448))


def few_events(path, **changes):
    ends = (np.array([10, 10, 44]), np.array([0, 0, 17])), (np.array([3, 3, 0]), np.array([224, 224, 250]))
    return ge.write_list(path, np.array([0, 1, 999]), *ends, np.array([50, -50, 175]), [SINGLES], **changes)


@pytest.mark.parametrize(("name", "scanner", "crystals"), [("signa", "signa", 448), ("dmi4", "discovery-mi", 544)])
def test_lists_that_stir_reads(cases, name, scanner, crystals):
    scan = petlens.read_scan(cases / f"ge_rdf9/{name}.BLF")
    found, events = petlens.info(scan), scan.read(scan.blocks())
    assert (found.scanner, found.prompts, found.duration_s, found.isotope) == (scanner, 3, 2, "F-18")
    assert (events.first[0], events.second[0]) == (10 * crystals, 3 * crystals + crystals // 2)
    np.testing.assert_allclose(events.tof_mm, np.array([50, -50, 100]) * 13e-12 * 3e11 / 2, rtol=0.003)


def test_blocks_have_their_gaps_and_the_header_turns_them(tmp_path):
    """Crystal 17 is the second of the second module, and ring 44 the last of five blocks."""
    turn, across_mm = 2 * np.pi / 28, 3.975 * -6.5 + 0.3 * -1.5
    x, y = across_mm * np.cos(turn) + 320.3 * np.sin(turn), 320.3 * np.cos(turn) - across_mm * np.sin(turn)
    path, expected_mm = few_events(tmp_path / "a.BLF", patientEntry=1), np.array([x, y, 5.3156 * 22 + 2.8 * 2])
    np.testing.assert_allclose(petlens.read_scan(path, "RAS").scanner.positions_mm[44 * 448 + 17], expected_mm, 1e-5)
    feet_first = petlens.read_scan(path).with_axes(petlens.Axes("RAS"), "as given")
    np.testing.assert_allclose(feet_first.scanner.positions_mm[44 * 448 + 17], expected_mm * (-1, 1, -1), 1e-5)


def test_time_counts_from_the_frames_start(tmp_path):
    scan = petlens.read_scan(few_events(tmp_path / "a.BLF", frameStartCoincTStamp=ge.FIRST_MS + 1))
    assert scan.start_ms.tolist() == [0, 998]
    assert "1 events before it" in scan.notes[0]


def test_randoms_are_the_window_times_two_singles_rates(tmp_path):
    model = petlens.SystemModel.of(petlens.read_scan(few_events(tmp_path / "a.BLF")))
    first, second = np.array([448 * 3 + 5], "u4"), np.array([448 * 40 + 200], "u4")
    per_ms = 351 * 13.02e-12 * np.floor(SINGLES[3, 5]) * np.floor(SINGLES[40, 200]) / 1000
    assert model.randoms.per_block[0] * model.randoms.pattern.of_pairs(first, second) == pytest.approx(per_ms, 1e-3)


def test_a_norm_and_the_geometry_file_beside_it(tmp_path):
    """By NiftyPET's formulas for GE's bins, crystals 250 and 17 lie in view 21 and radial bin 187."""
    geometry = np.random.default_rng(1).integers(3000, 6000, (16, 357))
    ge.write_norm(tmp_path / "geo3d", geometry=geometry)
    norm, scan = ge.write_norm(tmp_path / "norm3d", 2000 / SINGLES), petlens.read_scan(few_events(tmp_path / "a.BLF"))
    found = read_norm(norm).efficiency(scan.scanner).of_pairs(np.array([44 * 448 + 17], "u4"), np.array([250], "u4"))
    expected = SINGLES[44, 17] * SINGLES[0, 250] / 2000**2 / (geometry[21 % 16, 187] * 2.2110049e-4)
    assert found == pytest.approx(expected, 1e-5)
    assert petlens.read_scan(tmp_path).beside["norm"] == [norm]


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (1 / SINGLES, None),
        (SINGLES, "inverted"),
        (1 / SINGLES[:, ::-1], "reverse"),
        (1 / np.roll(SINGLES, 8, 1), "shift"),
    ],
)
def test_a_norm_is_tested_against_the_singles(tmp_path, stored, cause):
    norm = read_norm(ge.write_norm(tmp_path / "norm", stored / stored.mean()))
    verdict = examine_norm(petlens.SystemModel.of(petlens.read_scan(few_events(tmp_path / "a.BLF")), norm))
    assert verdict.objection is None if cause is None else cause in verdict.objection


def test_a_wrong_sign_of_time_of_flight_is_put_right(tmp_path):
    folder = petlens.simulate(scanner="signa", duration_s=1, prompts_per_s=150e3, still=True).save(tmp_path)
    scan = petlens.read_scan(folder / "scan.petsird")
    right, wrong = (
        petlens.read_scan(ge.as_rdf9(tmp_path / f"{sign}.BLF", scan, tof_sign=sign), "RAI") for sign in (1, -1)
    )
    assert not tof_is_reversed(right)
    mended = Inputs().scan(wrong)
    np.testing.assert_array_equal(mended.read(mended.blocks()).tof_mm, right.read(right.blocks()).tof_mm)
    assert "reversed" in mended.notes[0]


def test_unknown_axes_stop_all_but_info_which_names_nobody(tmp_path, refused, capsys):
    path = few_events(tmp_path / "Zyxwell.BLF")
    for command in ("motion", "recon", "run", "export --to stir"):
        assert all(word in refused(*command.split(), path, "-o", tmp_path / "out") for word in ("--site", "--axes"))
    assert main(["info", str(path)]) == 0
    printed = capsys.readouterr().out
    assert "GE RDF9" in printed and not any(secret.decode() in printed for secret in SECRETS)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"isListCompressed": 1}, "unglepl"), ({"majorVersion": 10}, "RDF10"), ({"patientPosition": 2}, "one side")],
)
def test_other_ge_lists_are_refused_by_name(tmp_path, refused, changes, cause):
    assert cause in refused("info", few_events(tmp_path / "a.BLF", **changes))


def test_other_formats_are_refused_by_name(still, tmp_path, refused):
    for system, name in {"1208": "Vision", "1104": "mCT", "HRRT": "HRRT"}.items():
        assert name in refused("info", copy_of(still, tmp_path / system, ("system:=2008", f"system:={system}")))
    for name, cause in {"LIST0000.BLF": "RDF8", "a.l64": "HRRT"}.items():
        (tmp_path / name).write_bytes(bytes(range(256)))
        assert cause in refused("info", tmp_path / name)


def test_time_before_the_first_tag_is_not_counted(tmp_path):
    scan = petlens.read_scan(few_events(tmp_path / "a.BLF", frameStartCoincTStamp=0))
    assert (scan.duration_s, scan.notes) == (pytest.approx(1, abs=0.01), [])


def test_a_site_goes_with_the_axes_of_a_patient_who_lies_otherwise(tmp_path, refused):
    path, site = few_events(tmp_path / "a.BLF", patientEntry=1), petlens.Axes("RAI", 11, (1, 2, 3))
    scan = petlens.read_scan(path)
    site = petlens.Site(scan.scanner.name, len(scan.scanner), False, 1.0, site)
    by_header, by_hand = (Inputs().scan(each, site) for each in (scan, petlens.read_scan(path, "LAS")))
    np.testing.assert_allclose(by_hand.scanner.positions_mm, by_header.scanner.positions_mm, atol=1e-3)
    with pytest.raises(petlens.InputError, match="no patient could lie"):
        Inputs().scan(petlens.read_scan(path, "RAS"), replace(site, axes=petlens.Axes("LAS")))
    assert "leave --axes out" in refused("calibrate", path, "--axes", "LAS", "--image", path, "-o", tmp_path / "out")


def test_a_norm_never_loses_its_geometry_unnoticed(tmp_path):
    norm = ge.write_norm(tmp_path / "norm3d", 2000 / SINGLES)
    for name in ("geo1", "geo2"):
        ge.write_norm(tmp_path / name, geometry=np.full((16, 357), 4000))
    with pytest.raises(petlens.InputError, match="2 geometry files"):
        read_norm(norm)
    few_events(tmp_path / "a.BLF")
    norm.write_bytes(norm.read_bytes()[:9000])
    assert "damaged" in petlens.read_scan(tmp_path).notes[0]
