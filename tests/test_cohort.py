import json
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import psutil
import pytest
from browser import opened, plotted, read_table
from distributed import Client

import petlens
from petlens.workflows.cohorts.cluster import local_cluster

QUICK = {"voxel_mm": 5.0, "iterations": 1, "directions": 28, "frame_s": 2.0}


def make_dataset(root, subjects, corrupt):
    """Short simulated scans, with FreeSurfer-style labels in another place. One has a T1, and one is noise."""
    for number in range(1, subjects + 1):
        folder = root / f"sourcedata/sub-{number:02}/ses-a/pet"
        simulation = petlens.simulate(duration_s=4, prompts_per_s=200e3, seed=number, still=number > 1)
        simulation.save(folder)
        mri = root / f"derivatives/freesurfer/sub-{number:02}/mri"
        mri.mkdir(parents=True)
        labels = simulation.regions.labels.moved(petlens.core.poses.to_matrices([9, -14, 20, 0, 0, 0.05]))
        nib.save(nib.MGHImage(labels.data, labels.affine), mri / "aparc+aseg.mgz")
    t1 = np.where(simulation.activity.data > 1, 0.6, simulation.activity.data).astype("f4")
    nib.save(nib.MGHImage(t1, labels.affine), root / "derivatives/freesurfer/sub-02/mri/orig.mgz")
    (root / f"sourcedata/sub-{corrupt:02}/ses-a/pet/scan.l").write_bytes(np.random.default_rng(0).bytes(4000))
    return root


def kill_a_worker_once_busy(out, pids):
    """`pids` are those of a cluster that the caller started."""
    deadline = time.monotonic() + 200
    while not list(out.glob("logs/*/.stages/motion.npz")) and time.monotonic() < deadline:
        time.sleep(0.2)
    max(map(psutil.Process, pids), key=lambda process: sum(process.cpu_times()[:2])).kill()


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Three subjects on two worker processes, one of which is killed in mid-scan."""
    root = make_dataset(tmp_path_factory.mktemp("study"), 3, corrupt=3)
    out = root / "derivatives/petlens"
    with local_cluster(2) as cluster, Client(cluster) as client:
        pids = list(client.run(lambda: __import__("os").getpid()).values())
        sockets = [
            each for pid in (None, *pids) for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"
        ]
        killer = threading.Thread(target=kill_a_worker_once_busy, args=(out, pids))
        killer.start()
        result = petlens.bids(root, out, "participant", scheduler=cluster.scheduler_address, **QUICK)
        killer.join()
    return root, out, result, {each.laddr.ip for each in sockets}


@pytest.mark.long
def test_one_bad_scan_fails_alone_and_nothing_listens_beyond_loopback(cohort):
    _, out, result, addresses = cohort
    assert (result.processed, list(result.failed)) == (["sub-01_ses-a", "sub-02_ses-a"], ["sub-03_ses-a"])
    assert (out / "sub-02/ses-a/pet/sub-02_ses-a_seg-aparcaseg_desc-preproc_tacs.tsv").exists()
    assert [path.name[:6] for path in out.glob("*/*/pet/*_space-T1w_desc-preproc_pet.nii.gz")] == ["sub-02"]
    assert addresses == {"127.0.0.1"}


@pytest.mark.long
def test_a_rerun_does_only_what_is_missing_and_gets_the_same(cohort, refused):
    root, out, *_ = cohort
    path = out / "sub-01/ses-a/pet/sub-01_ses-a_desc-preproc_pet.nii.gz"
    on_cluster = nib.load(path).get_fdata()
    shutil.rmtree(out / "logs/sub-01_ses-a")
    assert petlens.bids(root, out, "participant", workers=1, **QUICK).processed == ["sub-01_ses-a"]
    np.testing.assert_allclose(nib.load(path).get_fdata(), on_cluster, atol=0.01 * on_cluster.max())
    assert "sub-03_ses-a" in refused("bids", root, out, "participant", "--participant_label", "03")


@pytest.mark.long
def test_the_group_level_puts_failures_first(cohort):
    root, out, *_ = cohort
    petlens.bids(root, out, "group")
    table = pd.read_csv(out / "group.tsv", sep="\t")
    pd.testing.assert_frame_equal(petlens.load(out).table, table)
    assert table[["scan", "status"]].to_numpy().tolist() == [
        ["sub-03_ses-a", "failed"],
        ["sub-01_ses-a", "done"],
        ["sub-02_ses-a", "done"],
    ]


@pytest.mark.long
def test_the_group_page_agrees_with_its_table_and_leads_to_each_scan(cohort):
    out = cohort[1]
    table = pd.read_csv(out / "group.tsv", sep="\t")
    with opened(out) as page:
        shown = read_table(page, "Failures")
        assert list(shown["mean_displacement_mm"][1:]) == [f"{mm:.2f}" for mm in table["mean_displacement_mm"][1:]]
        assert f"and {(shown['needs'] == 'yes').sum()} needed" in page.locator(".verdicts dd").text_content()
        assert page.locator(".reasons").inner_text() == "n/a: the scan is not complete."
        assert sum(len(trace["x"]) for trace in plotted(page, "cohort")[0]["data"]) == 2
        page.get_by_role("link", name="sub-02_ses-a").click()
        assert page.locator("h1").text_content() == "sub-02_ses-a"


@pytest.mark.long
def test_the_bids_validator_accepts_the_derivatives(cohort):
    validator = shutil.which("bids-validator-deno", path=Path(sys.executable).parent)
    done = subprocess.run([validator, cohort[1], "--json"], capture_output=True, text=True, check=False)
    assert [issue for issue in json.loads(done.stdout)["issues"]["issues"] if issue["severity"] == "error"] == []
