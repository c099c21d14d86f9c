"""Paths or loaded objects in, loaded objects out, with a record of where each came from."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.compute import Array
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
from petlens.io.poses.transforms import checked_rigid, read_rigid
from petlens.io.scans import companion, read_norm, read_scan
from petlens.io.site_file import Site, read_site, site_path
from petlens.io.tables.region_tables import read_groups, read_names
from petlens.io.text import PathLike
from petlens.model.system import SystemModel
from petlens.workflows.steps.mounting import with_known_axes, with_right_timing, with_site

ScanLike = PathLike | Scan
ImageLike = PathLike | Volume | Any  # or a nibabel image
LabelsLike = ImageLike | Regions
NamesLike = PathLike | Mapping[int, str]
PosesLike = PathLike | PoseFile | Poses
NormLike = PathLike | Norm
SiteLike = PathLike | Site
TransformLike = PathLike | Array
MergeLike = PathLike | Sequence[PathLike] | Mapping[str, str | Sequence[str]]


class Inputs:
    def __init__(self) -> None:
        self.sources: Sources = {}
        self.notes: list[str] = []
        self.acquisition = Acquisition()
        self.site: Site | None = None

    def any_scan(self, source: ScanLike, site: SiteLike | None = None) -> Scan:
        """With a site's axes if it has some, and otherwise with axes that may be a guess."""
        scan = source if isinstance(source, Scan) else read_scan(source)
        self.sources["scan"], self.acquisition = scan.files, scan.acquisition
        if site is not None:
            self.sources["site"] = [] if isinstance(site, Site) else [site_path(site)]
            self.site = site if isinstance(site, Site) else read_site(site_path(site))
        return with_right_timing(with_site(scan, self.site))

    def scan(self, source: ScanLike, site: SiteLike | None = None, mumap: ImageLike | None = None) -> Scan:
        """With axes that are known."""
        scan = self.any_scan(source, site)
        return with_known_axes(scan, lambda: self.mumap(scan, mumap))

    def image(self, role: str, source: ImageLike, dynamic: bool = False) -> volumes.Image:
        if isinstance(source, Volume):
            if source.data.ndim not in (3, 3 + dynamic):
                raise InputError(f"the {role} must be a 3-D image")
            check_grid(source.grid, f"the {role}")
            image = volumes.Image(source, f"the {role}", [])
        elif hasattr(source, "dataobj"):
            image = volumes.Image(volume_of(source, f"the {role}", dynamic), f"the {role}", [])
        else:
            image = volumes.read_image(source, self.acquisition, dynamic)
        self.sources[role] = image.files
        return image

    def activity(self, role: str, source: ImageLike, dynamic: bool = False) -> Volume:
        volume, cleared = volumes.as_activity(self.image(role, source, dynamic))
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

    def t1(self, source: ImageLike | None) -> Volume | None:
        return None if source is None else volumes.as_anatomy(self.image("t1", source))

    def transform(self, source: TransformLike | None) -> Array | None:
        """From a point of the reference position to the T1."""
        if source is None:
            return None
        if not isinstance(source, np.ndarray):
            self.sources["t1_transform"] = [Path(source)]
            return read_rigid(Path(source))
        if source.shape != (4, 4):
            raise InputError("`t1_transform` must be a file, or a 4 × 4 matrix")
        self.sources["t1_transform"] = []
        return checked_rigid(source, "`t1_transform`")

    def groups(self, merge: MergeLike) -> dict[str, list[str]]:
        """The regions to merge under each new name, from a mapping, tables, or texts such as `striatum=*putamen,11`."""
        if isinstance(merge, Mapping):
            groups = {name: [each] if isinstance(each, str) else list(map(str, each)) for name, each in merge.items()}
        else:
            groups = {}
            for item in [merge] if isinstance(merge, str | os.PathLike) else merge:
                name, equals, members = str(item).partition("=")
                if equals and not os.path.exists(item):  # noqa: PTH110  (never raises)
                    groups.setdefault(name.strip(), []).extend(each for each in members.split(",") if each.strip())
                else:
                    self.sources.setdefault("merge", []).append(Path(item))
                    groups |= read_groups(item)
        if not all(name.strip() and members for name, members in groups.items()):
            raise InputError("`merge` needs a name and some regions, as in striatum=*putamen,*caudate")
        return groups

    def calibration(self, model: SystemModel, mumap: Volume | None, factor: float | None) -> float | None:
        """Bq/mL per cps/mL, from the scan's site if that had these efficiencies, or else as given.

        Without a map there are no Bq/mL, so a site that has axes then serves for those alone.
        """
        if (site := self.site) is None or (mumap is None and site.axes is not None):
            return factor
        if factor is not None:
            raise InputError("give `site` or `calibration`, not both")
        if site.norm != (model.norm is not None):
            remedy = "give `norm`" if site.norm else "calibrate again with `norm`"
            raise InputError(
                f"`site` was measured {'with' if site.norm else 'without'} a norm file, which sets the scale: {remedy}"
            )
        return site.calibration

    def poses(self, scan: Scan | None, source: PosesLike) -> Poses:
        if isinstance(source, Poses):
            if not np.isfinite(source.parameters).all():
                raise InputError("the poses hold NaN")
            self.sources["poses"] = []
            return source
        file = source if isinstance(source, PoseFile) else PoseFile(source)
        poses = file.read(scan)
        self.sources["poses"] = file.files
        return poses

    def norm(self, scan: Scan, source: NormLike | None) -> Norm | None:
        if (source := companion(scan, "norm") if source is None else source) is None:
            return None
        norm = source if isinstance(source, Norm) else read_norm(source)
        self.sources["norm"] = norm.files
        return norm

    def model(self, scan: Scan, norm: NormLike | None, hardware: ImageLike | None) -> SystemModel:
        """What stays still. A scan that was given as a folder brings that folder's files for any left out."""
        hardware = companion(scan, "hardware") if hardware is None else hardware
        return SystemModel.of(scan, self.norm(scan, norm), self.attenuation("hardware", hardware))

    def mumap(self, scan: Scan, source: ImageLike | None) -> Volume | None:
        return self.attenuation("mumap", companion(scan, "mumap") if source is None else source)

    def motion_to_undo(
        self, scan: Scan, source: PosesLike | None, reference_s: tuple[float, float] | None
    ) -> Poses | None:
        if source is None:
            return None
        poses = self.poses(scan, source)
        return poses if reference_s is None else poses.relative_to(*reference_s)
