"""petlens replaces only what it wrote, and a folder holds one scan's results."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
from makers import copy_of, edit

import petlens
from petlens.cli import main
from petlens.io.outputs.folder import Stage, save_stages

QUICK = {"voxel_mm": 8.0, "iterations": 1, "directions": 28, "frame_s": 1.0}


def manifest_of(folder):
    return json.loads((folder / "petlens.json").read_text())


def writing(name, text, **inputs):
    return Stage(name, inputs, {}, {f"{name}.txt": partial(Path.write_text, data=text)})


@pytest.mark.parametrize(
    ("command", "name"),
    [("simulate", "scan.l"), ("simulate", "mumap.nii.gz"), ("motion", "pose.tsv"), ("recon", "report.html")],
)
def test_a_users_file_is_never_replaced(still, tmp_path, refused, monkeypatch, command, name):
    (tmp_path / name).write_text("the only copy")
    monkeypatch.setattr(petlens, command, lambda **options: pytest.fail("the work began"))
    assert name in refused(command, *([] if command == "simulate" else [still / "scan.l"]), "-o", tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "the only copy"}


def test_an_output_that_the_user_has_edited_is_kept(tmp_path):
    save_stages(tmp_path, "motion", [writing("motion", "first")])
    (tmp_path / "motion.txt").write_text("mine!")
    with pytest.raises(petlens.InputError, match=r"motion\.txt has been changed"):
        save_stages(tmp_path, "motion", [writing("motion", "second")])
    assert (tmp_path / "motion.txt").read_text() == "mine!"


def test_a_second_scan_is_refused_and_the_first_may_return(still, sample, tmp_path, refused):
    out = petlens.recon(still / "scan.l", voxel_mm=8, iterations=1).save(tmp_path / "out")
    before = manifest_of(out)
    assert "another scan" in refused("motion", sample, "-o", out)
    with pytest.raises(petlens.InputError, match="another scan"):
        petlens.info(sample).save(out)
    assert manifest_of(out) == before
    assert main(["motion", str(copy_of(still, tmp_path / "moved")), "-o", str(out)]) == 0
    assert manifest_of(out)["stages"].keys() == {"recon", "motion", "report"}


def test_saves_at_the_same_time_lose_no_stage(tmp_path):
    def slowly(path):
        time.sleep(0.2)
        path.write_text("done")

    names = [f"stage{number}" for number in range(6)]
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda name: save_stages(tmp_path, name, [Stage(name, {}, {}, {name: slowly})]), names))
    assert sorted(manifest_of(tmp_path)["stages"]) == names


@pytest.mark.parametrize("edited", [False, True])
def test_a_folder_of_format_1_is_taken_over_whole(tmp_path, edited):
    """That format has no checksums. A file that is newer than its record has been edited."""
    (scan := tmp_path / "scan").write_text("events")
    save_stages(out := tmp_path / "out", "run", [writing(name, "old", scan=[scan]) for name in ("motion", "recon")])
    manifest = manifest_of(out) | {"format_version": 1}
    for stage in manifest["stages"].values():
        del stage["sha256"], stage["scan"]
    (out / "petlens.json").write_text(json.dumps(manifest))
    if edited:
        os.utime(out / "recon.txt", (time.time() + 60,) * 2)
        with pytest.raises(petlens.InputError, match=r"recon\.txt has been changed"):
            save_stages(out, "recon", [writing("recon", "new", scan=[scan])])
    save_stages(out, "motion", [writing("motion", "new", scan=[scan])])
    assert [(out / name).read_text() for name in ("motion.txt", "recon.txt")] == ["new", "old"]
    assert manifest_of(out)["stages"]["recon"]["files"] == ["recon.txt"]
    scan.write_text("other events")
    with pytest.raises(petlens.InputError, match="another scan"):
        save_stages(out, "motion", [writing("motion", "new", scan=[scan])])


@pytest.mark.long
def test_a_cohort_redoes_an_edited_header_and_keeps_an_edited_output(still, tmp_path):
    header = copy_of(still, tmp_path / "sourcedata/sub-01/pet", ("image duration (sec):=3.0", "%comment:=aaa"))
    out = tmp_path / "derivatives/petlens"
    process = partial(petlens.bids, tmp_path, out, "participant", workers=1, **QUICK)
    assert (process().processed, process().processed) == (["sub-01"], [])
    status = header.stat()
    edit(header, "aaa", "bbb")
    os.utime(header, ns=(status.st_atime_ns, status.st_mtime_ns))
    table = out / "sub-01/pet/sub-01_desc-confounds_timeseries.tsv"
    written = table.read_bytes()
    table.write_text("mine")
    assert table.name in process().failed["sub-01"]
    assert table.read_text() == "mine"
    table.write_bytes(written)
    assert process().processed == ["sub-01"]


@pytest.mark.long
def test_a_multi_echo_run_is_processed(cases, tmp_path):
    """Its volumes are all alike while the head moves, so the poses must come from the events."""
    study = shutil.copytree(cases / "bids_multi_echo/study", tmp_path / "study", copy_function=shutil.copyfile)
    result = petlens.bids(study, out := tmp_path / "out", "participant", workers=1, **QUICK)
    assert (result.processed, result.failed) == (["sub-01"], {})
    assert manifest_of(out / "logs/sub-01")["stages"]["motion"]["summary"]["needs_correction"]
    assert "MR series gave no poses" in (out / "sub-01.html").read_text()


def test_small_results_load_and_a_folder_without_one_is_refused(still, ball_head, tmp_path):
    assert petlens.load(petlens.info(still / "scan.l").save(tmp_path / "info")) == petlens.info(still / "scan.l")
    simulation = petlens.load(still)
    assert simulation.regions.names[0] == "left white matter" and not simulation.poses.parameters.any()
    assert petlens.info(simulation.save(tmp_path / "copy") / simulation.scan_name).duration_s == 3
    given = {"activity": ball_head[1], "names": {1: "=ball", 2: "17"}, "directions": 28}
    result = petlens.detect(ball_head[0], scanner="mmr", events=1e6, **given)
    loaded = petlens.load(result.save(tmp_path / "plan"))
    assert (loaded.plan, loaded.verdicts, loaded.notes) == (result.plan, result.verdicts, result.notes)
    for name in ("table", "fisher_table", "dose", "weakest_changes"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(result, name), check_dtype=False)
    (tmp_path / "plan/dose.tsv").write_bytes(b"\xff\n\xfe")
    for folder, command, cause in (
        ("plan", None, "damaged"),
        ("info", "recon", "no whole"),
        ("none", None, "no saved"),
    ):
        with pytest.raises(petlens.InputError, match=cause):
            petlens.load(tmp_path / folder, command)
