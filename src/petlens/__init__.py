"""Head motion and regional detectability from brain PET list-mode data.

Each command is a function here. Names are loaded on first use, so that importing petlens is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from petlens.core.compute import set_device, set_threads
    from petlens.core.errors import InputError
    from petlens.core.poses import Poses
    from petlens.core.regions import Regions
    from petlens.core.scan import Scan
    from petlens.core.volume import Volume
    from petlens.detectability.analysis import Plan
    from petlens.io.poses.pose_file import PoseFile
    from petlens.io.scans import read_scan
    from petlens.workflows.audit import audit
    from petlens.workflows.cohort import bids
    from petlens.workflows.detect import detect
    from petlens.workflows.info import info
    from petlens.workflows.motion import motion
    from petlens.workflows.recon import recon
    from petlens.workflows.run import run
    from petlens.workflows.simulate import demo, simulate
    from petlens.workflows.study import study

_HOMES = {
    "InputError": "core.errors",
    "Plan": "detectability.analysis",
    "PoseFile": "io.poses.pose_file",
    "Poses": "core.poses",
    "Regions": "core.regions",
    "Scan": "core.scan",
    "Volume": "core.volume",
    "audit": "workflows.audit",
    "bids": "workflows.cohort",
    "demo": "workflows.simulate",
    "detect": "workflows.detect",
    "info": "workflows.info",
    "motion": "workflows.motion",
    "read_scan": "io.scans",
    "recon": "workflows.recon",
    "run": "workflows.run",
    "set_device": "core.compute",
    "set_threads": "core.compute",
    "simulate": "workflows.simulate",
    "study": "workflows.study",
}
__all__ = [
    "InputError",
    "Plan",
    "PoseFile",
    "Poses",
    "Regions",
    "Scan",
    "Volume",
    "audit",
    "bids",
    "demo",
    "detect",
    "info",
    "motion",
    "read_scan",
    "recon",
    "run",
    "set_device",
    "set_threads",
    "simulate",
    "study",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("petlens")
    if name not in _HOMES:
        raise AttributeError(f"module 'petlens' has no attribute {name!r}")
    return getattr(import_module(f"petlens.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
