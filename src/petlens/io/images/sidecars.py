"""The JSON file that BIDS puts beside an image."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.io.text import PathLike, read_text


def read_json(path: PathLike) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a BIDS sidecar")
    return content


def with_sidecar(image: Path) -> list[Path]:
    """The image's file, then its sidecar if it has one."""
    sidecar = image.with_name(re.sub(r"(?i)\.(nii|mgz|mgh)(\.gz)?$", "", image.name) + ".json")
    return [image, sidecar] if sidecar.is_file() else [image]


def read_sidecar(image: Path) -> dict[str, Any]:
    """Empty if the image has none."""
    files = with_sidecar(image)
    return read_json(files[1]) if len(files) > 1 else {}


def generated_by(path: Path) -> tuple[str, int | None]:
    """The program that made the derivative dataset which holds a file, in lower case, and its major version."""
    for folder in path.absolute().parents[:4]:  # as in sub-01/ses-a/func
        if (description := folder / "dataset_description.json").is_file():
            programs = read_json(description).get("GeneratedBy")
            first = programs[0] if isinstance(programs, list) and programs and isinstance(programs[0], dict) else {}
            major = re.match(r"v?(\d{1,4})\.", str(first.get("Version")))
            return str(first.get("Name", "")).lower(), int(major[1]) if major else None
    return "", None


def times_in(sidecar: dict[str, Any], key: str, count: int, path: Path, each: bool = False) -> Array:
    """`count` numbers under a key. With `each`, a single number stands for all."""
    try:
        values = np.array(sidecar[key], float)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: {key} must be given as numbers") from error
    if each and values.ndim == 0:
        values = np.full(count, values)
    if values.shape != (count,):
        raise InputError(f"{path} gives {values.size} values of {key} for {count} volumes")
    if not np.isfinite(values).all():
        raise InputError(f"{path}: {key} must be given as numbers")
    return values
