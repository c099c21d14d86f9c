"""Small files, read whole."""

import os
import re
from pathlib import Path

from charset_normalizer import from_bytes

from petlens.core import limits
from petlens.core.errors import InputError

PathLike = str | os.PathLike[str]


def existing_file(path: PathLike) -> Path:
    """The path of a regular file that holds something."""
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty")
    return path


def read_text(path: PathLike) -> str:
    path = existing_file(path)
    if path.stat().st_size > limits.TABLE_BYTES:
        raise InputError(f"{path} is larger than the {limits.TABLE_BYTES >> 20} MB allowed for a text file")
    text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if text is None:
        raise InputError(f"{path} is not a text file")
    return re.sub(r"\r\n?", "\n", str(text))
