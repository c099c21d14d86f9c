"""Head motion and regional detectability from brain PET list-mode data.

Each command is a function here. `__init__.pyi` lists the public names, which are loaded on first use, so that importing
petlens is quick.
"""

from importlib import import_module
from typing import Any

import lazy_loader

_public, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    return import_module("importlib.metadata").version("petlens") if name == "__version__" else _public(name)
