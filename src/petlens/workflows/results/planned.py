"""The files that a command will write, so that a folder which cannot take them is refused before the work."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from petlens.io.outputs.folder import ALIGNED_MUMAP, IN_MEMORY, check_folder, scan_identity
from petlens.io.text import PathLike

MOTION = ["pose.tsv", "movements.tsv", "pose_itk.tfm", "pose_yrt.csv", "pose_fsl.mat/", "pose_fsl_reference.nii.gz"]
DETECT = ["regions.tsv", "dose.tsv", "weakest_changes.tsv", "fisher.tsv", "subregions.nii.gz", "hidden_contrast.nii.gz"]
EXPORT = [f"{name}.{ending}" for name in ("prompts", "multiplicative", "additive") for ending in ("hs", "s")]
EXPORT += ["start.hv", "start.v", "osem.par"]
STUDIES = {"motion": ["mmd.tsv", "summary.tsv", "wilcoxon.tsv"], "detectability": ["norms.tsv"]}
FIGURES = {
    "motion": ["poses"],
    "recon": ["image", "mumap_overlay", "labels_overlay", "tacs"],
    "detect": ["hidden_contrast", "dose", "subjects", "scanners", "weakest_changes"],
    "audit": ["audit"],
    "export": [],
    "calibrate": ["phantom"],
    "study": ["mmd_by_d", "mmd_by_method", *(f"figure_{number}" for number in range(1, 6))],
}
DEMO = {"mumap": True, "labels": True}


def _has_map(options: Mapping[str, Any]) -> bool:
    return bool(options.get("mumap") or ("scan" in options and options["scan"].beside.get("mumap")))


def _recon(options: Mapping[str, Any], compare: bool) -> list[str]:
    stem = "pet" if _has_map(options) else "nac_pet"
    extras = {
        f"uncorrected_{stem}.nii.gz": compare,
        ALIGNED_MUMAP: stem == "pet",
        "tacs.tsv": options.get("labels"),
        "aligned_labels.nii.gz": options.get("labels"),
        "ratios.tsv": options.get("reference_region"),
        "reference.tsv": options.get("reference_region"),
        "regional.tsv": options.get("labels"),
        **dict.fromkeys(
            ("asymmetry.tsv", "regional_covariance.npy", "kinetics/"), stem == "pet" and options.get("labels")
        ),
        **dict.fromkeys((f"{stem}_t1w.nii.gz", "pet_to_t1w.lta", "pet_to_t1w.tfm"), options.get("t1")),
        "dicom/": options.get("dicom"),
    }
    return [f"{stem}.nii.gz", f"{stem}.json", *(name for name, wanted in extras.items() if wanted)]


def _simulate(options: Mapping[str, Any]) -> list[str]:
    petlink = options.get("format", str(options.get("scanner", "mmr")).lower()) == "mmr"
    head = [] if "activity" in options else ["activity.nii.gz", "mumap.nii.gz", "labels.nii.gz", "names.tsv"]
    return [
        *(["scan.l", "scan.l.hdr"] if petlink else ["scan.petsird"]),
        "true_pose.tsv",
        *head,
        *["t1.nii.gz"] * ("study" in options),
    ]


def planned_files(command: str, options: Mapping[str, Any]) -> dict[str, list[str]]:
    """By stage. `options` are the arguments of the command's function, with the scan loaded."""
    if command == "simulate":
        return {"simulate": _simulate(options)}
    whole = command in ("run", "demo")
    files = {
        "motion": MOTION + ["mr_pose.tsv"] * ("mr" in options) + ["given_pose.tsv"] * ("poses" in options),
        "recon": _recon(DEMO if command == "demo" else options, whole or options.get("compare", False)),
        "calibrate": ["site.toml"],
        "export": EXPORT + ["mumap.hv", "mumap.v"] * _has_map(options),
        "detect": DETECT,
        "audit": [
            "findings.tsv",
            "frames.tsv",
            "z.nii.gz",
            *["spots.tsv"] * ("spots_mm" in options or "spot_mask" in options),
        ],
        "study": STUDIES.get(options.get("kind", ""), []),
    }
    stages = ("motion", "recon", "detect") if whole else (command,)
    figures = [f"figures/{name}.png" for stage in stages for name in FIGURES[stage]]
    return {stage: files[stage] for stage in stages} | {"report": ["report.html", *figures]}


def check_output(directory: PathLike, command: str, options: Mapping[str, Any]) -> None:
    scan = (
        partial(scan_identity, options["scan"].files) if "scan" in options else lambda: IN_MEMORY * (command == "demo")
    )
    check_folder(directory, planned_files(command, options), scan)
