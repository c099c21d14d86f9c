"""Output folders. Files are finished out of sight and then renamed into place, and petlens.json lists them.

A folder holds one scan's results, and only files that petlens wrote are ever replaced.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from petlens.core.errors import InputError
from petlens.io.outputs.ownership import check_own, checksums_by_age, fingerprint, is_inside, remove, sha256
from petlens.io.text import PathLike

FORMAT_VERSION = 2
MANIFEST, LOCK = "petlens.json", ".petlens.lock"
ALIGNED_MUMAP = "aligned_mumap.nii.gz"  # an output that a search for inputs must pass over
IN_MEMORY = "in memory"
Sources = dict[str, list[Path]]  # the files of each input
Writer = Callable[[Path], object]


@dataclass(frozen=True)
class Stage:
    """One step's share of an output folder. An input with no paths was given as an object in memory.

    `scan_file` is the one of `files` that is itself a scan's events, if there is one. A stage that is copied from
    another folder keeps what was `recorded` there of its scan and inputs.
    """

    name: str
    inputs: Mapping[str, Sequence[Path]]
    settings: Mapping[str, Any]
    files: Mapping[str, Writer]
    summary: Mapping[str, Any] = field(default_factory=dict)
    scan_file: str | None = None
    recorded: Mapping[str, Any] = field(default_factory=dict)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2, default=lambda value: value.tolist()) + "\n", encoding="utf-8")


def write_atomically(path: Path, writer: Writer) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=path.parent) as hidden:
        writer(Path(hidden, path.name))
        Path(hidden, path.name).replace(path)


@dataclass(frozen=True)
class Folder:
    """What petlens.json says is in a folder. `unfinished` lists the files of a save that was cut off."""

    path: Path
    stages: dict[str, Any]
    unfinished: list[tuple[str, str]]
    command: str = ""

    @classmethod
    def read(cls, path: Path) -> "Folder":
        if not (record := path / MANIFEST).exists():
            return cls(path, {}, [])
        try:
            manifest = json.loads(record.read_bytes())
            if manifest["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer petlens: upgrade, or choose another output folder")
            stages = manifest["stages"]
            if manifest["format_version"] == 1:
                stages = {name: _from_format_1(record, stage) for name, stage in stages.items()}
            unfinished = [(str(name), str(digest)) for name, digest in manifest.get("unfinished", [])]
            folder = cls(path, stages, unfinished, str(manifest.get("command", "")))
            folder.written_by(stages)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            raise InputError(f"{record} is damaged: choose another output folder") from error
        return folder

    def written_by(self, stages: Iterable[str]) -> list[tuple[str, str]]:
        listed = [pair for name in stages if name in self.stages for pair in self.stages[name]["sha256"].items()]
        return [(name, str(digest)) for name, digest in listed + self.unfinished if is_inside(name)]

    def copy_of(self, name: str) -> Stage:
        record = self.stages[name]
        files = {file: partial(shutil.copyfile, self.path / file) for file in record["files"] if is_inside(file)}
        kept = {key: record[key] for key in ("scan", "inputs")}
        return Stage(name, {}, record["settings"], files, record["summary"], recorded=kept)

    def check(self, stages: Collection[str], names: Iterable[str], scan: Callable[[], str | None]) -> None:
        """Refuse to save `stages`, with files called `names`, if that would lose a file or mix two scans' results.

        `scan` gives the identity of the scan. It is called only if needed, because it reads the whole file.
        """
        staying = {
            name: stage["scan"] for name, stage in self.stages.items() if name not in stages and stage.get("scan")
        }
        if staying and (own := scan()) and (others := [name for name, found in staying.items() if found != own]):
            raise InputError(
                f"{self.path} holds the results of another scan ({', '.join(others)}): choose another output folder"
            )
        earlier = self.written_by(stages)
        check_own(self.path, [*names, *(name for name, _ in earlier)], earlier)


@dataclass(frozen=True)
class Saved:
    """Where a loaded result came from, and what its report said."""

    folder: Folder
    stages: list[str]
    verdicts: list[str]
    notes: list[str]

    def copy_to(self, directory: PathLike, command: str) -> Path:
        if Path(directory).resolve() == self.folder.path.resolve():
            return Path(directory)
        return save_stages(directory, command, [self.folder.copy_of(name) for name in self.stages])


def _from_format_1(record: Path, stage: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no checksums of the outputs, and names a stage's scan only among its inputs."""
    checksums, scan = checksums_by_age(record.parent, stage["files"], record), stage["inputs"].get("scan")
    return stage | {"sha256": checksums, "scan": scan[0]["sha256"] if isinstance(scan, list) else scan}


def scan_identity(files: Sequence[Path]) -> str:
    """The checksum of a scan's events, which are the first of its files."""
    return sha256(files[0]) if files else IN_MEMORY


def check_folder(
    directory: PathLike, planned: Mapping[str, Sequence[str]] | None = None, scan: Callable[[], str | None] = str
) -> None:
    """Fail before the work, not after it, if the results could not be saved. `planned` has each stage's files."""
    directory, planned = Path(directory), planned or {}
    nearest = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write to {directory}: {nearest} is not a writable folder")
    with FileLock(directory / LOCK) if (directory / LOCK).exists() else nullcontext():
        Folder.read(directory).check(planned, [name for names in planned.values() for name in names], scan)


def save_stages(directory: PathLike, command: str, stages: Sequence[Stage]) -> Path:
    """Write the stages, replacing all that earlier runs of the same stages left. Other stages' files stay."""
    directory = Path(directory)
    inputs = {path.resolve() for stage in stages for paths in stage.inputs.values() for path in paths}
    for name in (name for stage in stages for name in stage.files):
        if (directory / name).resolve() in inputs:
            raise InputError(f"{directory / name} is an input and would be overwritten: choose another output folder")
    check_folder(directory)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=directory) as hidden:
        records: dict[str, Any] = {}
        checksums: dict[str, str] = {}
        for stage in stages:
            records[stage.name] = _write(Path(hidden), stage, checksums)
            checksums |= records[stage.name]["sha256"]
        with FileLock(directory / LOCK):
            folder = Folder.read(directory)
            folder.check(
                records, checksums, lambda: next(filter(None, (each["scan"] for each in records.values())), None)
            )
            earlier = folder.written_by(records)
            # Until the last file is in place, the manifest claims no result, but still owns both versions of each file.
            staying = {name: stage for name, stage in folder.stages.items() if name not in records}
            _write_manifest(directory, command, staying, {}, unfinished=[*earlier, *checksums.items()])
            remove(
                directory, {name for name, _ in earlier if (directory / name).resolve() not in inputs} - set(checksums)
            )
            for name in checksums:
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                Path(hidden, name).replace(directory / name)
            _write_manifest(directory, command, staying, records)
    return directory


def _write(folder: Path, stage: Stage, before: Collection[str]) -> dict[str, Any]:
    """Run a stage's writers, and return its record. One writer may make several files."""
    for name, writer in stage.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        writer(folder / name)
    names = sorted({path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()} - set(before))
    scan = [folder / stage.scan_file] if stage.scan_file else stage.inputs.get("scan")
    return {
        "scan": None if scan is None else scan_identity(scan),
        "inputs": {role: [fingerprint(path) for path in paths] or IN_MEMORY for role, paths in stage.inputs.items()},
        "settings": stage.settings,
        "summary": stage.summary,
        "files": names,
        "sha256": {name: sha256(folder / name) for name in names},
        **stage.recorded,
    }


def _write_manifest(directory: Path, command: str, staying: dict[str, Any], new: dict[str, Any], **more: Any) -> None:
    content = {
        "version": version("petlens"),
        "format_version": FORMAT_VERSION,
        "command": command,
        "inputs": {role: found for stage in new.values() for role, found in stage["inputs"].items()},
        "settings": {key: value for stage in new.values() for key, value in stage["settings"].items()},
        "stages": staying | new,
        **more,
    }
    write_atomically(directory / MANIFEST, lambda path: write_json(path, content))
