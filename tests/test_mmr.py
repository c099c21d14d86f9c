import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from makers import SECRETS, edit, words_of, write_container

import petlens
from petlens.cli import main
from petlens.io.listmode import mmr, petlink
from petlens.io.scans import read_norm

TAG = 1 << 31


def all_events(source):
    scan = petlens.read_scan(source)
    read = [scan.read(scan.blocks(), delayed) for delayed in (False, True)]
    return np.hstack([[each.first, each.second, np.repeat(each.times_s, each.counts)] for each in read])


def rewrite(header, words):
    np.asarray(words, "<u4").tofile(header.with_suffix(""))


def test_real_sample_counts(shared, capsys):
    assert main(["info", str(shared / "data/mmr/PET_ACQ_small.l.hdr.STIR"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["scanner"], found["prompts"], found["delayeds"], round(found["duration_s"], 2)) == (
        "mmr",
        218_881,
        35_320,
        0.61,
    )


@pytest.mark.parametrize("prompt", [1, 0])
def test_decoding_equals_stirs(shared, prompt):
    theirs = pd.read_csv(shared / "data/mmr/stir_first_events.tsv", sep="\t").query(f"prompt == {prompt}")
    scan = petlens.read_scan(shared / "data/mmr/small_listmode_file.l")
    events = scan.read(scan.blocks(), delayed=not prompt)
    for end, detectors in ((1, events.first[: len(theirs)]), (2, events.second[: len(theirs)])):
        np.testing.assert_array_equal(detectors, theirs[f"ring{end}"] * 504 + theirs[f"crystal{end}"])
        np.testing.assert_allclose(
            -scan.scanner.positions_mm[detectors], theirs[[f"{axis}{end}_mm" for axis in "xyz"]], atol=2e-3
        )


@given(st.lists(st.integers(0, petlink.ADDRESSES - 1), min_size=1))
def test_encoding_undoes_decoding_in_either_order(addresses):
    first, second = petlink.decode(np.array(addresses, "u4"), delayed=True)
    assert petlink.encode(first, second).tolist() == petlink.encode(second, first).tolist() == addresses


def test_time_counts_from_the_first_tag_and_other_tags_change_nothing(sample, monkeypatch):
    clean, words = all_events(sample), words_of(sample)
    words[words >> 29 == 0b100] += 6_664_894
    others = [0xA0080123, 0xBC000000, 0xC4000010, 0xE0000001, 0xFFFF0000]
    rewrite(sample, np.insert(words, np.arange(500) * 400, np.tile(others, 100)))
    monkeypatch.setattr(mmr, "SURVEY_WORDS", 1000)
    np.testing.assert_array_equal(all_events(sample), clean)


def test_events_before_the_first_tag_are_kept_at_time_zero(sample):
    words = words_of(sample)
    rewrite(sample, np.concatenate([words[words >> 30 == 1][:5000], words]))
    scan = petlens.read_scan(sample)
    assert scan.prompts.sum() == 218_881 + 5000
    assert scan.prompts[scan.blocks(0, 0.001)].sum() > 5000


@pytest.mark.parametrize(("ms", "words"), [(3, "backwards"), (3 * 86_400_000, "leaps")])
def test_a_broken_clock_is_refused_by_its_place(sample, refused, ms, words):
    rewrite(sample, np.insert(words_of(sample), 100_000, TAG + ms))
    message = refused("info", sample)
    assert words in message
    assert "word 100000" in message


def test_a_file_cut_inside_a_word(sample):
    words = words_of(sample)[:100_000]
    sample.with_suffix("").write_bytes(words.tobytes() + b"\1\2")
    found = petlens.info(sample)
    assert (found.prompts, found.duration_s) == ((words >> 30 == 1).sum(), (words >> 29 == 0b100).sum() / 1000)
    assert "cut short" in found.notes[0]


def test_addresses_beyond_the_sinogram(sample, refused):
    clean, words = all_events(sample), words_of(sample)
    rewrite(sample, np.insert(words, [10, 20, 30], (1 << 30) + petlink.ADDRESSES))
    np.testing.assert_array_equal(all_events(sample), clean)
    assert "3 events" in petlens.info(sample).notes[-1]
    rewrite(sample, np.insert(words, np.arange(9000), (1 << 31) - 1))
    assert "beyond the last sinogram" in refused("info", sample)


@pytest.mark.parametrize(
    "restyle",
    [
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text.upper(),
        lambda text: text.replace(b":=", b"  := ") + b"%comment:=Universit\xe9\n",
        lambda text: text.replace(b"scan.l", rb"D:\Export\old name.l"),
    ],
)
def test_header_styles(sample, restyle):
    clean = petlens.info(sample)
    sample.write_bytes(restyle(sample.read_bytes()))
    assert petlens.info(sample) == clean


def test_a_missing_data_file_is_named(sample, refused):
    sample.with_suffix("").unlink()
    assert "looked for scan.l" in refused("info", sample)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("compression:=1", "compression:=11", "axial compression"),
        ("(bits):=32", "(bits):=64", "64"),
        ("time bins:=1", "time bins:=13", "TOF"),
        ("system:=2008", "system:=1104", "mCT"),
        ("%patient orientation:=HFS", "", "orientation"),
    ],
)
def test_other_layouts_are_refused_by_name(sample, refused, old, new, named):
    edit(sample, old, new)
    assert named in refused("info", sample)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("mMR_sinogram.s.hdr", "sinogram"), ("norm.n.hdr", "norm"), ("norm.n", "norm"), ("mu_map.hv", "image")],
)
def test_the_wrong_kind_of_file_is_named(shared, refused, name, kind):
    assert f"{kind} file, not a list-mode scan" in refused("info", shared / "data/mmr" / name)


@pytest.mark.parametrize(
    ("orientation", "to_lps"), [("HFS", (1, 1, -1)), ("HFP", (-1, -1, -1)), ("FFS", (-1, 1, 1)), ("FFP", (1, -1, 1))]
)
def test_patient_orientations(sample, orientation, to_lps):
    edit(sample, "HFS", orientation)
    angle = 2 * np.pi * 40 / 504
    in_gantry = np.array([335 * np.sin(angle), -335 * np.cos(angle), 4.0625 * (3 - 31.5)])
    np.testing.assert_allclose(
        petlens.read_scan(sample).scanner.positions_mm[3 * 504 + 40], in_gantry * to_lps * (-1, -1, 1), atol=1e-3
    )


def test_clocks_of_the_real_sample(sample):
    found = petlens.read_scan(sample).acquisition
    assert (found.start_gmt_s, found.injection_s) == (17 * 3600 + 35, -(53 * 60 + 35))
    assert found.start_local_s == pytest.approx(18 * 3600 + 35.75, abs=0.01)


@pytest.mark.parametrize("kind", ["dcm", "bf", "second tag", "inside", "ptd"])
def test_every_container_gives_the_same_events_and_norm(shared, sample, tmp_path, kind):
    folder, norm = tmp_path / "an export é", shared / "data/mmr/norm.n"
    path = write_container(kind, folder / "list", sample.read_bytes(), sample.with_suffix("").read_bytes())
    write_container(kind, folder / "norm", norm.with_suffix(".n.hdr").read_bytes(), norm.read_bytes())
    np.testing.assert_array_equal(all_events(path), all_events(sample))
    np.testing.assert_array_equal(all_events(folder), all_events(sample))
    np.testing.assert_array_equal(read_norm(folder).tables["axial"], read_norm(norm).tables["axial"])


def test_a_missing_bf_is_named_and_the_patient_is_not(sample, tmp_path, refused):
    path = write_container("dcm", tmp_path / "export/list", sample.read_bytes(), b"1234")
    path.with_suffix(".bf").unlink()
    message = refused("info", path)
    assert "list.bf" in message
    assert not any(secret.decode() in message for secret in SECRETS)


def test_norm_follows_its_published_formula(shared, sample):
    values = np.fromfile(shared / "data/mmr/norm.n", "<f4")
    geometry, interference, crystals, axial, _ = np.split(values, np.cumsum([127 * 344, 344 * 9, 64 * 504, 837]))
    scanner, addresses = (
        petlens.read_scan(sample).scanner,
        np.random.default_rng(0).integers(petlink.ADDRESSES, size=3000),
    )
    first, second = petlink.decode(addresses.astype("u4"), delayed=True)
    expected = []
    for address, (r1, c1), (r2, c2) in zip(
        addresses, (divmod(int(d), 504) for d in first), (divmod(int(d), 504) for d in second)
    ):
        group, radial, view = (abs(r2 - r1) + 5) // 11, address % 344, address // 344 % 252
        start = sum([127, 115, 115, 93, 93, 71, 71, 49, 49, 27][: group and 2 * group - (r2 < r1)])
        pair = crystals[r1 * 504 + (c1 - 1) % 504] * crystals[r2 * 504 + (c2 - 1) % 504] * bool(c1 % 9 and c2 % 9)
        expected.append(
            geometry[(r1 + r2) * 344 + radial]
            * interference[radial * 9 + view % 9]
            * pair
            / axial[start + r1 + r2 - max(0, 11 * group - 5)]
        )
    efficiency = read_norm(shared / "data/mmr/norm.n").efficiency(scanner)
    np.testing.assert_allclose(efficiency.of_pairs(first, second), expected, rtol=1e-5)
    np.testing.assert_allclose(efficiency.of_pairs(second, first), expected, rtol=1e-5)
