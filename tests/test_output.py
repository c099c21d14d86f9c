import errno
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from petlens import InputError
from petlens.io.outputs.folder import Stage, save_stages


def stage(name, inputs=(), **texts):
    return Stage(
        name, {"given": list(inputs)}, {}, {file: partial(Path.write_text, data=text) for file, text in texts.items()}
    )


def contents(folder):
    files = (path for path in folder.glob("[!.]*") if path.is_file() and path.name != "petlens.json")
    return {path.name: path.read_text() for path in files}


def test_a_second_run_replaces_its_own_stage_and_nothing_else(tmp_path):
    (tmp_path / "mine").write_text("notes")
    save_stages(tmp_path, "run", [stage("motion", pose="1"), stage("recon", pet="1", tacs="1")])
    save_stages(tmp_path, "recon", [stage("recon", [tmp_path / "pose"], nac_pet="2")])
    assert contents(tmp_path) == {"mine": "notes", "pose": "1", "nac_pet": "2"}
    manifest = json.loads((tmp_path / "petlens.json").read_text())
    assert manifest.keys() >= {"version", "format_version", "inputs", "settings"}


def test_an_input_is_never_overwritten(tmp_path):
    save_stages(tmp_path, "motion", [stage("motion", pose="1")])
    with pytest.raises(InputError, match="is an input"):
        save_stages(tmp_path, "motion", [stage("motion", [tmp_path / "pose"], pose="2")])
    assert contents(tmp_path) == {"pose": "1"}


def test_a_full_disk_harms_nothing(tmp_path):
    def fill(path):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save_stages(tmp_path, "recon", [stage("recon", pet="1", tacs="1")])
    with pytest.raises(OSError, match="No space"):
        save_stages(tmp_path, "recon", [Stage("recon", {}, {}, {**stage("recon", pet="2").files, "tacs": fill})])
    assert sorted(path.name for path in tmp_path.iterdir()) == [".petlens.lock", "pet", "petlens.json", "tacs"]
    assert contents(tmp_path) == {"pet": "1", "tacs": "1"}


def test_a_kill_in_mid_write_harms_nothing(tmp_path):
    save_stages(tmp_path, "recon", [stage("recon", pet="1")])
    code = (
        "import os, sys; from petlens.io.outputs.folder import *; save_stages(sys.argv[1], '', [Stage('recon', {}, {}, "
        "{'pet': lambda path: (path.write_text('half'), os._exit(9))})])"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path], check=False).returncode == 9
    assert contents(tmp_path) == {"pet": "1"}


def test_a_manifest_cannot_remove_files_outside_its_folder(tmp_path):
    (tmp_path / "precious").write_text("1")
    save_stages(tmp_path / "out", "recon", [stage("recon", pet="1")])
    manifest = tmp_path / "out/petlens.json"
    manifest.write_text(manifest.read_text().replace('"pet"', '"../precious"'))
    save_stages(tmp_path / "out", "recon", [stage("recon", other="2")])
    assert (tmp_path / "precious").exists()
