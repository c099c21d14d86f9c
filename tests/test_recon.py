import json

import numpy as np
import pandas as pd
import pytest
from makers import SECRETS, copy_of, words_of, write_container, write_slices

import petlens
from petlens.cli import main
from petlens.core.poses import to_matrices
from petlens.imaging.resampling import coarsen, region_means, smooth
from petlens.io.images.nifti import read_nifti
from petlens.io.listmode.mmr_norm import TABLES, MmrNorm
from petlens.io.scans import search_folder
from petlens.simulation.head import synthetic_head
from petlens.workflows import run as run_module
from petlens.workflows.results.planned import planned_files

QUICK = {"voxel_mm": 4.0, "iterations": 1}


def errors_of(image, truth, regions):
    found, expected = region_means(smooth(image, 9), regions), region_means(smooth(truth, 10), regions)
    return np.abs(found / expected * (expected @ regions.volumes_ml) / (found @ regions.volumes_ml) - 1)[
        regions.volumes_ml > 20
    ]


@pytest.fixture(scope="module")
def exported(moving, tmp_path_factory):
    """`run` on a scanner's export, named after the patient, with a displaced DICOM map: (export, output folder)."""
    folder, head = tmp_path_factory.mktemp("export") / "Zyxwell Quentina", synthetic_head()
    write_container(
        "ptd", folder / "Zyxwell_77310419", (moving / "scan.l.hdr").read_bytes(), (moving / "scan.l").read_bytes()
    )
    displaced = coarsen(head.mumap, 2.5, 5).moved(to_matrices([5, -4, 5, 0, 0, 0]))
    write_slices(folder / "mrac", [displaced.holding(displaced.data * 1e4)], SeriesDescription="Head_UMAP")
    line = [
        "run",
        folder,
        "--labels",
        moving / "labels.nii.gz",
        "--names",
        moving / "names.tsv",
        "--reference",
        "0:8",
        "--voxel",
        3,
        "--iterations",
        1,
    ]
    line += ["--reference-region", "*cerebellum", "--dicom", "--directions", 56, "-o", folder.parent / "out"]
    assert main(list(map(str, line))) == 0
    return line, folder.parent / "out"


def test_run_restores_the_image_and_prices_the_motion(exported):
    out, head = exported[1], synthetic_head()
    after, before = (
        errors_of(read_nifti(out / name), head.activity, head.regions)
        for name in ("pet.nii.gz", "uncorrected_pet.nii.gz")
    )
    assert after.max() < 0.05 < before.max()
    sidecar, regions = json.loads((out / "pet.json").read_text()), pd.read_csv(out / "regions.tsv", sep="\t")
    assert sidecar["AttenuationMapShift"] == pytest.approx(8.1, abs=2)
    assert (sidecar["Units"], sidecar["ScatterFraction"][0]) == ("cps/mL", pytest.approx(25, abs=5))
    assert 0.5 < regions["dose_kept"].median() < 0.9
    placed = petlens.load(out).recon.regions
    without, corrected = (region_means(read_nifti(out / f"{name}pet.nii.gz"), placed) for name in ("uncorrected_", ""))
    assert np.corrcoef(regions["bias_uncorrected"], without / corrected - 1)[0, 1] > 0.85
    ratios = pd.read_csv(out / "ratios.tsv", sep="\t").iloc[0]
    assert ratios[["left cerebellum", "right cerebellum"]].mean() == pytest.approx(1, abs=0.01)


def test_a_runs_limits_are_those_of_the_true_activity(exported):
    own, head = petlens.load(exported[1]).detect, synthetic_head()
    counts = {name: getattr(own.plan, name) for name in ("events", "scatter_fraction", "randoms_fraction")}
    true = petlens.detect(
        head.regions, activity=head.activity, mumap=head.mumap, scanner="mmr", directions=56, **counts
    )
    assert (own.table["sub_information"] / true.table["sub_information"]).median() == pytest.approx(1, abs=0.1)


@pytest.mark.long
def test_the_result_passes_an_audit_given_only_the_export(exported):
    """The map comes from the folder, and the sidecar tells that the head must be tracked."""
    line, out = exported
    result = petlens.audit(line[1], out / "pet.nii.gz", reference_s=(0, 8))
    assert result.findings.empty
    assert not result.misregistered
    assert (
        "ventricle" not in json.loads((out / "petlens.json").read_text())["stages"]["report"]["summary"]["verdicts"][2]
    )


def test_every_output_was_planned_so_that_its_place_was_checked_first(exported):
    line, out = exported
    options = {"scan": petlens.read_scan(line[1]), "labels": True, "reference_region": True, "dicom": True}
    planned = tuple(name for names in planned_files("run", options).values() for name in names)
    stages = json.loads((out / "petlens.json").read_text())["stages"].values()
    assert [name for stage in stages for name in stage["files"] if not name.startswith(planned)] == []


def test_a_run_loads_as_it_was_saved(exported, tmp_path):
    out = exported[1]
    result, summary = petlens.load(out), json.loads((out / "petlens.json").read_text())["stages"]["report"]["summary"]
    assert isinstance(result, petlens.RunResult)
    assert (result.verdicts, result.detect.verdicts) == (summary["verdicts"], summary["verdicts"][2:])
    tables = {"pose": result.motion.table, "tacs": result.recon.tacs, "regions": result.detect.table}
    for name, table in (tables | {"movements": result.motion.movements.table()}).items():
        pd.testing.assert_frame_equal(table, pd.read_csv(out / f"{name}.tsv", sep="\t"), check_dtype=False, rtol=1e-4)
    fisher, row = result.detect.fisher_table, result.detect.table.set_index("name").loc["left putamen"]
    assert fisher.loc["left putamen", "left putamen"] * row["uptake"] ** 2 == pytest.approx(row["information"])
    assert result.recon.mumap.data.max() == pytest.approx(0.145, rel=0.1)
    result.save(tmp_path)
    assert search_folder(tmp_path)["mumap"] == []
    assert (tmp_path / "pet.nii.gz").read_bytes() == (out / "pet.nii.gz").read_bytes()
    assert petlens.load(tmp_path, "motion").verdicts == summary["verdicts"][:1]


def test_no_output_names_the_patient(exported):
    files = [path for path in exported[1].rglob("*") if path.is_file()]
    contents = [path.read_bytes() + str(path.relative_to(exported[1])).encode() for path in files]
    contents += [str(np.load(path)["tree"]).encode() for path in files if path.suffix == ".npz"]
    assert len(files) > 100
    assert not any(secret in content for secret in SECRETS for content in contents)


def test_a_rerun_reuses_only_unchanged_stages(exported, monkeypatch):
    class Needed(Exception):
        pass

    def needed(*arguments):
        raise Needed

    line, out = exported
    monkeypatch.setattr(run_module, "find_poses", needed)
    monkeypatch.setattr(run_module, "reconstruct", needed)
    image = (out / "pet.nii.gz").read_bytes()
    assert main(list(map(str, line))) == 0
    assert (out / "pet.nii.gz").read_bytes() == image
    with pytest.raises(Needed):
        main([*map(str, line), "--stop", "20"])
    slice_file = next((line[1] / "mrac").iterdir())
    slice_file.write_bytes(slice_file.read_bytes()[:-2] + (1000).to_bytes(2, "little"))
    with pytest.raises(Needed):
        main(list(map(str, line)))


@pytest.mark.long
def test_values_depend_on_neither_voxel_size_nor_window(moving):
    options = {
        "poses": moving / "true_pose.tsv",
        "mumap": moving / "mumap.nii.gz",
        "labels": moving / "labels.nii.gz",
        "align_mumap": False,
        "align_labels": False,
        "iterations": 1,
    }
    frames = petlens.recon(moving / "scan.l", frames="8,100", voxel_mm=5, **options)
    fine = petlens.recon(moving / "scan.l", start_s=20, voxel_mm=1.7, calibration=2, **options)
    weights = frames.regions.volumes_ml
    totals = [*frames.tacs.to_numpy()[:, 2:] @ weights, fine.tacs.to_numpy()[0, 2:] @ weights / 2]
    np.testing.assert_allclose(totals, totals[0], rtol=0.025)
    assert (frames.sidecar["FrameDuration"], fine.sidecar["Units"]) == ([8, 22], "Bq/mL")
    assert sum(frames.sidecar["Prompts"]) == petlens.info(moving / "scan.l").prompts


@pytest.mark.long
def test_against_the_reference_scanner_with_a_hot_spot_on_the_left(reference, tmp_path):
    from petlens.io.images.nifti import write_nifti

    truth, where_mm = read_nifti(reference.folder / "activity.nii.gz"), np.array([-30.0, 10.0, 30.0])
    spot = np.linalg.norm(truth.grid.coordinates_mm() - where_mm[:, None, None, None], axis=0) < 5
    write_nifti(tmp_path / "hot.nii", truth := truth.holding(truth.data + 10 * truth.data.max() * spot))
    options = ["--activity", tmp_path / "hot.nii", "--mumap", "mumap.nii.gz", "--randoms-fraction", 0.4]
    reference("scanner.py", *options, "--duration", 20, "-o", tmp_path / "scan")
    result = petlens.recon(
        tmp_path / "scan.l",
        mumap=reference.folder / "mumap.nii.gz",
        labels=reference.folder / "labels.nii.gz",
        voxel_mm=3,
        iterations=1,
    )
    image, counted = result.image, json.loads((tmp_path / "scan.truth.json").read_text())
    assert (
        np.linalg.norm(image.holding(np.maximum(image.data - 0.3 * image.data.max(), 0)).centroid_mm() - where_mm) < 1
    )
    assert errors_of(image, truth, result.regions).max() < 0.04
    assert result.sidecar["ScatterFraction"][0] == pytest.approx(
        100 * counted["scatters"] / (counted["scatters"] + counted["trues"]), abs=2.5
    )
    assert (
        0.7 < image.data.sum() * image.grid.voxel_ml / counted["initial_decays_per_s"] < 1
    )  # the rest is detection efficiency


@pytest.mark.long
def test_randoms_add_nothing_to_the_image(tmp_path):
    totals = []
    for share in (0, 0.75):
        simulation = petlens.simulate(
            still=True, duration_s=2, prompts_per_s=150e3 / (1 - share), randoms_fraction=share
        )
        scan = simulation.save(tmp_path / str(share)) / "scan.l"
        image = petlens.recon(scan, mumap=simulation.mumap, align_mumap=False, voxel_mm=6, iterations=1).image
        totals.append(region_means(image, simulation.regions) @ simulation.regions.volumes_ml)
    assert totals[1] == pytest.approx(totals[0], rel=0.04)


def test_hardware_and_decay_are_undone(moving):
    """A tube of known attenuation, and Rb-82, are claimed for a scan that had neither."""
    grid = petlens.core.volume.Grid.centred((110, 110, 100), 3.0, np.zeros(3))
    wall = np.clip(4.5 - np.abs(np.hypot(*grid.coordinates_mm()[:2]) - 150), 0, 3) / 3
    options = {"start_s": 6, "stop_s": 8, **QUICK}
    plain = petlens.recon(moving / "scan.l", **options).image.data.sum()
    claimed = petlens.recon(
        petlens.read_scan(moving / "scan.l", isotope="Rb-82"),
        hardware=petlens.Volume(0.2 * wall, grid.affine),
        **options,
    ).image.data.sum()
    assert claimed / plain == pytest.approx(2 ** (7 / 76.4) * 0.967 / 0.955 * np.exp(0.02 * 12 * 1.05), rel=0.025)


@pytest.mark.parametrize("paralysing", [False, True])
def test_dead_time_is_that_of_a_simulated_counter(still, tmp_path, paralysing):
    """One bucket of two blocks counts 400,000 singles a second. Each photon blinds its block for 2 µs."""
    tables = {name: np.ones(shape) for name, shape in TABLES.items()}
    tables |= {"paralysing": np.full(64, -2e-6 * paralysing), "nonparalysing": np.full(64, 2e-6 * (not paralysing))}
    header, rates = copy_of(still, tmp_path), np.where(np.arange(224) == 31, 400_000 // 8, 0)
    np.insert(words_of(header), 1000, 0xA0000000 + (np.arange(224) << 19) + rates).astype("<u4").tofile(
        tmp_path / "scan.l"
    )
    live = petlens.SystemModel.of(petlens.read_scan(header), MmrNorm(tables, [])).live_fractions(0, 1).reshape(64, 504)
    counted, blind_until_s = 0, 0.0
    for time_s in np.random.default_rng(0).exponential(1 / 200_000, 100_000).cumsum():
        counted += (seen := time_s > blind_until_s)
        blind_until_s = time_s + 2e-6 if seen or paralysing else blind_until_s
    rings, crystals = np.nonzero(live < 1)
    assert (set(rings), set(crystals)) == (set(range(8, 16)), set(range(55, 72)) - {63})
    np.testing.assert_allclose(live[rings, crystals], counted / 100_000, rtol=0.01)


def test_the_real_sample_is_an_upright_brain_and_is_marked_uncorrected(shared, sample, tmp_path):
    (tmp_path / "out").mkdir()
    result = petlens.recon(sample, norm=shared / "data/mmr/norm.n", stop_s=900, smooth_mm=10, **QUICK)
    assert {path.name for path in result.save(tmp_path / "out").glob("*pet.*")} == {"nac_pet.nii.gz", "nac_pet.json"}
    assert (result.sidecar["AttenuationCorrection"], result.sidecar["FrameDuration"]) == ("none", [0.613])
    body = result.image.data > 0.3 * result.image.data.max()
    width, length, height = np.ptp(np.argwhere(body), axis=0)
    assert length > width > height
    areas = body.sum(axis=(0, 1))
    areas = areas[areas > 0]
    assert areas[-len(areas) // 6 :].sum() < areas[-len(areas) // 2 : -len(areas) // 3].sum() / 1.5  # a dome on top
