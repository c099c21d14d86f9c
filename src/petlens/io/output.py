"""Output folders. Files are finished out of sight and then renamed into place, and petlens.json lists them."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from petlens.core.errors import InputError
from petlens.io.text import PathLike

FORMAT_VERSION = 1
MANIFEST = "petlens.json"
Writer = Callable[[Path], object]


@dataclass(frozen=True)
class Stage:
    """One step's share of an output folder. An input with no paths was given as an object in memory."""

    name: str
    inputs: Mapping[str, Sequence[Path]]
    settings: Mapping[str, Any]
    files: Mapping[str, Writer]
    summary: Mapping[str, Any] = field(default_factory=dict)


@lru_cache(maxsize=4096)
def _sha256(path: Path, size: int, changed_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(path: Path) -> dict[str, Any]:
    """A file by its content. Its name is left out, because exports are often named after the patient."""
    status = path.stat()
    return {"bytes": status.st_size, "sha256": _sha256(path.resolve(), status.st_size, status.st_ctime_ns)}


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2, default=lambda value: value.tolist()) + "\n", encoding="utf-8")


def write_atomically(path: Path, writer: Writer) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=path.parent) as hidden:
        writer(Path(hidden, path.name))
        Path(hidden, path.name).replace(path)


def read_stages(directory: Path) -> dict[str, Any]:
    """What petlens.json says is in a folder already."""
    path = directory / MANIFEST
    if not path.exists():
        return {}
    try:
        manifest = json.loads(path.read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
        stages = {
            name: {**stage, "files": list(map(str, stage["files"]))} for name, stage in manifest["stages"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: remove it, or choose another output folder") from error
    if newer:
        raise InputError(f"{directory} was written by a newer petlens: upgrade, or choose another output folder")
    return stages


def check_folder(directory: PathLike) -> None:
    """Fail before the work, not after it, if the results could not be saved."""
    nearest = next(path for path in (Path(directory).absolute(), *Path(directory).absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write to {directory}: {nearest} is not a writable folder")
    read_stages(Path(directory))


def save_stages(directory: PathLike, command: str, stages: Sequence[Stage]) -> Path:
    """Write the stages, replacing all that earlier runs of the same stages left. Other stages' files stay."""
    directory = Path(directory)
    check_folder(directory)
    inputs = {path.resolve() for stage in stages for paths in stage.inputs.values() for path in paths}
    for name in (name for stage in stages for name in stage.files):
        if (directory / name).resolve() in inputs:
            raise InputError(f"{directory / name} is an input and would be overwritten: choose another output folder")
    records = read_stages(directory)
    earlier = {name for stage in stages for name in records.get(stage.name, {}).get("files", [])}
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=directory) as hidden:
        written: list[str] = []
        for stage in stages:
            names = _write(Path(hidden), stage.files, written)
            records[stage.name] = _record(stage, names)
            written += names
        write_json(Path(hidden, MANIFEST), _manifest(command, stages, records))
        _remove(directory, earlier - set(written), inputs)
        for name in [*written, MANIFEST]:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            Path(hidden, name).replace(directory / name)
    return directory


def _write(folder: Path, files: Mapping[str, Writer], before: Sequence[str]) -> list[str]:
    """Run the writers, and list every new file: one writer may make several."""
    for name, writer in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        writer(folder / name)
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    return sorted(found - set(before))


def _record(stage: Stage, names: list[str]) -> dict[str, Any]:
    inputs = {role: [fingerprint(path) for path in paths] or "in memory" for role, paths in stage.inputs.items()}
    return {"inputs": inputs, "settings": stage.settings, "summary": stage.summary, "files": names}


def _manifest(command: str, stages: Sequence[Stage], records: dict[str, Any]) -> dict[str, Any]:
    return {
        "version": version("petlens"),
        "format_version": FORMAT_VERSION,
        "command": command,
        "inputs": {role: found for stage in stages for role, found in records[stage.name]["inputs"].items()},
        "settings": {key: value for stage in stages for key, value in stage.settings.items()},
        "stages": records,
    }


def _remove(directory: Path, names: Iterable[str], inputs: set[Path]) -> None:
    root = directory.resolve()
    for path in ((root / name).resolve() for name in names):
        if path.is_relative_to(root) and path.is_file() and path not in inputs:
            path.unlink()
            if path.parent != root and not any(path.parent.iterdir()):
                path.parent.rmdir()
