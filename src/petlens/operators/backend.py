"""The choice between the CPU and the GPU, for all that is iterated."""

from importlib import import_module
from typing import Any

from petlens.core.compute import on_gpu


def backend() -> Any:
    """`operators.host` or `operators.cuda`. They have the same functions, each on its own kind of array."""
    return import_module("petlens.operators.cuda" if on_gpu() else "petlens.operators.host")
