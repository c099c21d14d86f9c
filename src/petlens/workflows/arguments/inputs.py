"""Paths or loaded objects in, loaded objects out, with a record of where each came from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.errors import InputError
from petlens.core.naming import check_indices, check_sides
from petlens.core.poses import Poses
from petlens.core.regions import Regions
from petlens.core.scan import Acquisition, Norm, Scan
from petlens.core.volume import Volume
from petlens.io.images import volumes
from petlens.io.images.nifti import check_grid, volume_of
from petlens.io.outputs.folder import Sources
from petlens.io.poses.pose_file import PoseFile
from petlens.io.scans import companion, read_norm, read_scan
from petlens.io.tables.region_tables import read_names
from petlens.io.text import PathLike
from petlens.model.system import SystemModel

ScanLike = PathLike | Scan
ImageLike = PathLike | Volume | Any  # or a nibabel image
LabelsLike = ImageLike | Regions
NamesLike = PathLike | Mapping[int, str]
PosesLike = PathLike | PoseFile | Poses
NormLike = PathLike | Norm


class Inputs:
    def __init__(self) -> None:
        self.sources: Sources = {}
        self.notes: list[str] = []
        self.acquisition = Acquisition()

    def scan(self, source: ScanLike) -> Scan:
        scan = source if isinstance(source, Scan) else read_scan(source)
        if scan.unusable:
            raise InputError(scan.unusable)
        self.sources["scan"], self.acquisition = scan.files, scan.acquisition
        return scan

    def image(self, role: str, source: ImageLike) -> volumes.Image:
        if isinstance(source, Volume):
            if source.data.ndim != 3:
                raise InputError(f"the {role} must be a 3-D image")
            check_grid(source.grid, f"the {role}")
            image = volumes.Image(source, f"the {role}", [])
        elif hasattr(source, "dataobj"):
            image = volumes.Image(volume_of(source, f"the {role}"), f"the {role}", [])
        else:
            image = volumes.read_image(source, self.acquisition)
        self.sources[role] = image.files
        return image

    def activity(self, role: str, source: ImageLike) -> Volume:
        volume, cleared = volumes.as_activity(self.image(role, source))
        if cleared:
            self.notes.append(f"{cleared:,} voxels of the {role} were NaN or negative, and are taken as no activity.")
        return volume

    def attenuation(self, role: str, source: ImageLike | None) -> Volume | None:
        return None if source is None else volumes.as_attenuation(self.image(role, source), tissue=role == "mumap")

    def regions(self, labels: LabelsLike, names: NamesLike | None = None) -> Regions:
        self.sources["labels"] = []
        regions = labels if isinstance(labels, Regions) else Regions(volumes.as_labels(self.image("labels", labels)))
        if names is not None:
            self.sources["names"] = [] if isinstance(names, Mapping) else [Path(names)]
            regions = Regions(regions.labels, names if isinstance(names, Mapping) else read_names(names))
        return self.checked(regions)

    def checked(self, regions: Regions) -> Regions:
        check_indices(regions)
        check_sides(regions)
        return regions

    def optional_regions(self, labels: LabelsLike | None, names: NamesLike | None = None) -> Regions | None:
        if labels is None and names is not None:
            raise InputError("`names` needs `labels`")
        return None if labels is None else self.regions(labels, names)

    def poses(self, source: PosesLike) -> Poses:
        if isinstance(source, Poses):
            if not np.isfinite(source.parameters).all():
                raise InputError("the poses hold NaN")
            self.sources["poses"] = []
            return source
        file = source if isinstance(source, PoseFile) else PoseFile(source)
        poses = file.read()
        self.sources["poses"] = file.files
        return poses

    def model(self, scan: Scan, norm: NormLike | None, hardware: ImageLike | None) -> SystemModel:
        """What stays still. A scan that was given as a folder brings that folder's files for any left out."""
        norm = companion(scan, "norm") if norm is None else norm
        if norm is not None:
            norm = norm if isinstance(norm, Norm) else read_norm(norm)
            self.sources["norm"] = norm.files
        return SystemModel.of(
            scan, norm, self.attenuation("hardware", companion(scan, "hardware") if hardware is None else hardware)
        )

    def mumap(self, scan: Scan, source: ImageLike | None) -> Volume | None:
        return self.attenuation("mumap", companion(scan, "mumap") if source is None else source)

    def motion_to_undo(self, source: PosesLike | None, reference_s: tuple[float, float] | None) -> Poses | None:
        if source is None:
            return None
        poses = self.poses(source)
        return poses if reference_s is None else poses.relative_to(*reference_s)
