"""Which files in a folder are petlens's own: those that it wrote, and that no one has changed since."""

import hashlib
from collections.abc import Collection, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from petlens.core.errors import InputError

Written = Collection[tuple[str, str]]  # each file's name within its folder, and its SHA-256 when it was written
FILE_CLOCK_S = 2.0  # the coarsest step in which a common file system keeps times
WRITING_S = 120.0  # from a stage's first file to its last, at most


@lru_cache(maxsize=4096)
def _sha256(path: Path, size: int, changed_ns: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256(path: Path) -> str:
    status = path.stat()
    return _sha256(path.resolve(), status.st_size, status.st_ctime_ns)


def fingerprint(path: Path) -> dict[str, Any]:
    """A file by its content. Its name is left out, because exports are often named after the patient."""
    return {"bytes": path.stat().st_size, "sha256": sha256(path)}


def is_inside(name: str) -> bool:
    """Whether a name from a record stays in its folder. A record is a text file, so it may have been edited."""
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def checksums_by_age(root: Path, names: Iterable[str], record: Path) -> dict[str, str]:
    """Checksums for a record of format 1, which lists files without them.

    The files were written together, and then the record. One that is newer than the record, or much newer than the
    oldest of them, has been changed. It gets a checksum that fits nothing.
    """
    paths = {name: root / name for name in names if is_inside(name)}
    together_s = [path.stat().st_mtime + WRITING_S for path in paths.values() if path.is_file()]
    latest_s = min([record.stat().st_mtime + FILE_CLOCK_S, *together_s])
    return {
        name: sha256(path) if path.is_file() and path.stat().st_mtime <= latest_s else ""
        for name, path in paths.items()
    }


def check_own(root: Path, names: Iterable[str], written: Written) -> None:
    """Refuse if anything that is not petlens's own stands in the place of one of `names`.

    A name that ends in a slash stands for a folder that petlens fills, and so for every file in it.
    """
    written = set(written)
    known = {name for name, _ in written}
    for name in sorted(_present(root, names)):
        path = root / name
        if name not in known:
            raise InputError(
                f"{path} would be replaced, and petlens has no record of writing it: move it, or choose another "
                "output folder"
            )
        if path.is_symlink() or not path.is_file() or (name, sha256(path)) not in written:
            raise InputError(
                f"{path} has been changed since petlens wrote it and would be lost: move it, or choose another "
                "output folder"
            )


def _present(root: Path, names: Iterable[str]) -> set[str]:
    found = set()
    for name in names:
        path = root / name
        if name.endswith("/") and path.is_dir():
            found |= {file.relative_to(root).as_posix() for file in path.rglob("[!.]*") if not file.is_dir()}
        elif path.exists() or path.is_symlink():
            found.add(name.rstrip("/"))
        found |= {above.as_posix() for above in Path(name).parents if (root / above).is_file()}
    return found


def remove(root: Path, names: Iterable[str]) -> None:
    """Delete files that `check_own` has passed, and any subfolder that this empties."""
    for path in (root / name for name in names):
        if path.is_file():
            path.unlink()
            if path.parent != root and not any(path.parent.iterdir()):
                path.parent.rmdir()
