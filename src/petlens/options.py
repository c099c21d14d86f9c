"""The command line's options. An option that is not given is not passed on, so defaults live in the functions alone."""

import argparse
import re
from typing import Any, NoReturn

from petlens.core.errors import InputError


def window(text: str) -> tuple[float, float]:
    start, _, stop = text.partition(":")
    return float(start), float(stop)


def count(text: str) -> float:
    """Such as 3e7, 30M or 30,000,000."""
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        text = text.replace(",", "")
    factor = {"k": 1e3, "m": 1e6, "g": 1e9}.get(text[-1:].lower())
    return float(text[:-1]) * factor if factor else float(text)


def share(text: str) -> float:
    """Such as 0.1 or 10%."""
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def seconds(text: str) -> float:
    """Such as 90, 90s, 40min or 1.5h."""
    number, unit = re.fullmatch(r"(?s)(.*?)\s*(s|min|h|)", text.lower()).groups()  # type: ignore[union-attr]
    return float(number) * {"min": 60, "h": 3600}.get(unit, 1)


def _text(metavar: str, help: str, dest: str | None = None, **more: Any) -> dict[str, Any]:
    return {"metavar": metavar, "help": help, **({"dest": dest} if dest else {}), **more}


def _number(metavar: str, help: str, dest: str | None = None, **more: Any) -> dict[str, Any]:
    return _text(metavar, help, dest, **{"type": float, **more})


def _switch(help: str, dest: str | None = None, action: str = "store_true") -> dict[str, Any]:
    return {"action": action, "help": help, **({"dest": dest} if dest else {})}


SEVERAL = {"nargs": "+", "action": "extend"}
OPTIONS: dict[str, dict[str, Any]] = {
    "scan": _text("SCAN", "any file of the scan, or its folder"),
    "image": _text("IMAGE", "the attenuation-corrected image to test, static or dynamic, in any unit and on any grid"),
    "scans": _text("SCAN", "scans with dense poses; without any, one is simulated for each trace", nargs="*"),
    "bids_dir": _text("BIDS_DIR", "a dataset with list mode in sourcedata/sub-*/[ses-*/]pet/"),
    "out_dir": _text("OUT_DIR", "the folder of derivatives"),
    "level": {"choices": ("participant", "group"), "help": "process each scan, or summarise those processed"},
    "--output": _text("DIR", "the folder to write into"),
    "--title": _text("TEXT", "a heading for the report; leave the patient's name out"),
    "--threads": _number("N", "threads to use (default: all cores)", type=int),
    "--device": {"choices": ("cpu", "cuda"), "help": "where iterations, tracker and Fisher pass run (default: cpu)"},
    "--json": _switch("print JSON"),
    "--axes": _text("XYZ", "where the x, y and z of a PETSIRD or GE file point in the patient, such as LPS"),
    "--orientation": _text("CODE", "HFS, HFP, FFS or FFP, in place of the file's"),
    "--isotope": _text("NAME", "such as C-11, in place of the file's or the tracer's"),
    "--pet-json": _text("FILE", "a BIDS PET sidecar with the injection, dose, weight and frames"),
    "--injection": _number("S", "the scan time of the injection: negative if it came first", "injection_s"),
    "--dose-mbq": _number("MBQ", "the activity injected"),
    "--weight-kg": _number("KG", "the subject's weight"),
    "--trust": _text(
        "INPUT", "use poses, mumap, labels, t1, norm or orientation even if the events contradict it", **SEVERAL
    ),
    "--poses": _text("FILE", "a pose table, or another program's realignment"),
    "--traces": _text("FILE", "a pose table for each scan, dense enough to score against", "traces", **SEVERAL),
    "--poses-format": _text(
        "NAME",
        "spm, fsl, afni, itk, niftyreg, lta, fmriprep24, fmriprep25, petprep or yrt, where the file does not tell",
    ),
    "--poses-image": _text("IMAGE", "the realignment's reference image, for FSL, AFNI, fMRIPrep and PETPrep"),
    "--poses-times": _text("FILE", "onset and duration of each pose, as a table or a BIDS PET sidecar"),
    "--mr": _text("IMAGE", "4-D MR series: NIfTI with a BIDS sidecar, or DICOM folders", **SEVERAL),
    "--mr-start": _number("S", "the scan time at which the first volume began", "mr_start_s"),
    "--tr": _number("S", "the time per volume", "tr_s"),
    "--method": _text("M", "auto (default), track, safe, nearest, interpolate, linear or rbf", type=str.lower),
    "--frame": _number("S", "the length of even pose rows (default: as short as the motion needs)", "frame_s"),
    "--surrogate": _text("NAME", "what the regressions use: pca (default), rate or moments", type=str.lower),
    "--reference": _text(
        "START:STOP", "the window, in s, whose mean position is the reference", "reference_s", type=window
    ),
    "--labels": _text("IMAGE", "regions, as NIfTI or FreeSurfer .mgz"),
    "--names": _text("TABLE", "columns index and name, or a colour table; FreeSurfer's own are built in"),
    "--merge": _text(
        "NAME=A,B", "add a region made of others, such as 'striatum=*putamen,*caudate'; or a table of them", **SEVERAL
    ),
    "--t1": _text("IMAGE", "the subject's anatomical image, in whose space the labels lie"),
    "--t1-transform": _text("FILE", "from the PET to the T1, as LTA or ITK, in place of a registration"),
    "--mumap": _text("IMAGE", "the head's attenuation: NIfTI or Interfile in 1/cm, or DICOM"),
    "--hardware": _text("IMAGE", "the attenuation of the bed and coils, in 1/cm"),
    "--norm": _text("FILE", "the vendor's norm file"),
    "--no-align-mumap": _switch("use the attenuation map where it is", "align_mumap", "store_false"),
    "--no-align-labels": _switch("use the labels, and their T1, where they are", "align_labels", "store_false"),
    "--start": _number(
        "S", "the start of the window, in s or as 40min; in detect, after the injection", "start_s", type=seconds
    ),
    "--stop": _number("S", "the end of the window", "stop_s", type=seconds),
    "--frames": _text("SPEC", "dynamic frames in s, such as 6x10,4x60 or 0:60,300:600"),
    "--frames-from": _text("ZERO", "what --frames count from: window (default) or injection", type=str.lower),
    "--voxel": _number("MM", "the side of a voxel (default: 2)", "voxel_mm"),
    "--iterations": _number("N", "passes of 21 subsets on the final grid (default: 2)", type=int),
    "--psf": _number("MM", "model a resolution of this FWHM", "psf_mm"),
    "--smooth": _number("MM", "smooth the image by this FWHM", "smooth_mm"),
    "--site": _text("FILE", "site.toml from calibrate, for the scanner's axes and for values in Bq/mL"),
    "--image": _text("IMAGE", "the vendor's reconstruction of this scan, in Bq/mL, as DICOM or NIfTI"),
    "--to": _text("PROGRAM", "stir, which also serves SIRF", type=str.lower),
    "--calibration": _number("F", "Bq/mL per cps/mL, in place of --site"),
    "--concentration": _number("BQ_ML", "the phantom's activity at the start of its scan", type=count),
    "--reference-region": _text(
        "NAME", "write ratios to the mean of these regions, such as '*cerebellum*cortex'", **SEVERAL
    ),
    "--dicom": _switch("also write a DICOM series"),
    "--compare": _switch("also reconstruct without motion correction"),
    "--activity": _text("IMAGE", "the activity, on any grid"),
    "--uptake": _text("TABLE", "columns index and uptake, or PETSurfer's gtm.stats.dat"),
    "--scanner": _text(
        "NAME", "mmr, truepoint, mct, vision, signa, discovery-mi, hrrt, neuroexplorer, or a .toml file", **SEVERAL
    ),
    "--events": _number("N", "expected prompts, such as 3e7 or 30M", type=count),
    "--tracer": _text("NAME", "fdg, amyloid, raclopride or ucb-j, for its usual uptakes, dose and window"),
    "--suv": _number("SUV", "the mean over all the labels during the scan, in place of the tracer's"),
    "--sensitivity": _number("CPS_KBQ", "the scanner's NEMA sensitivity", "sensitivity_cps_per_kbq"),
    "--between-subject": _number(
        "SD", "plan two groups, whose subjects spread by this much, as 0.1 or 10%%", type=share
    ),
    "--test-retest": _number("SD", "plan two scans of each subject, whose difference spreads by this much", type=share),
    "--scatter-fraction": _number(
        "F", "of the prompts that are not random (default: 0.3, or a protocol's; 0.25 in simulate)", type=share
    ),
    "--randoms-fraction": _number("F", "of the prompts (default: 0.2, or a protocol's)", type=share),
    "--fwhm": _number("MM", "the blur of the data, in place of the scanner's", "fwhm_mm"),
    "--no-tof": _switch("ignore time of flight", "tof", "store_false"),
    "--regions": _text("NAME", "report only these: names, indices or patterns such as '*hippocampus*'", **SEVERAL),
    "--position": _number("MM", "move the labels' centre to x y z", "position_mm", nargs=3),
    "--risk": _number("R", "the smooth risk at which a contrast is hidden (default: 0.3)"),
    "--power": _number("P", "the power at which a contrast is detectable (default: 0.8)", type=share),
    "--false-positives": _number("A", "the rate of false alarms at that power (default: 0.05)", type=share),
    "--contrast": _number("C", "the change of interest, as 0.1 or 10%% (default: 0.1; 0.15 in audit)", type=share),
    "--subregion-ml": _number("ML", "the volume of each subregion (default: 2)"),
    "--beta": _number("B", "the power of the volume in information_beta (default: 1)"),
    "--directions": _number("N", "directions to sum the information over (default: 224)", type=int),
    "--spot": _number(
        "MM", "x y z of a spot to give a verdict on; may be repeated", "spots_mm", nargs=3, action="append"
    ),
    "--spot-mask": _text("IMAGE", "a spot, as a mask"),
    "--spot-ml": _number("ML", "the volume of a spot, and of the ball searched for (default: 2)"),
    "--still": _switch("no motion"),
    "--duration": _number(
        "S", "the length of the scan, in s or as 20min (default in simulate: 60)", "duration_s", type=seconds
    ),
    "--rate": _number("N", "prompts per second (default: 150k)", "prompts_per_s", type=count),
    "--format": {"choices": ("mmr", "petsird"), "help": "the default is mmr for that scanner, and petsird for others"},
    "--study": _text("NAME", "epilepsy or receptor: the synthetic head as the subject of that guide", type=str.lower),
    "--seed": _number("N", "the random seed (default: 0)", type=int),
    "--participant-label": _text("LABEL", "only these subjects", "participants", **SEVERAL),
    "--session-label": _text("LABEL", "only these sessions", "sessions", **SEVERAL),
    "--run-label": _text("LABEL", "only these runs", "runs", **SEVERAL),
    "--freesurfer": _text("DIR", "FreeSurfer's subjects folder (default: derivatives/freesurfer)"),
    "--scheduler": _text("ADDRESS", "a running Dask scheduler, in place of a local cluster"),
    "--workers": _number("N", "processes in the local cluster (default: one per 2 threads and 4 GB)", type=int),
    "--no-pet-json": _switch("do not read the scans' BIDS sidecars", "use_pet_json", "store_false"),
    "--no-mr": _switch("do not take poses from MR series", "use_mr", "store_false"),
}
ALIASES = {"--output": ["-o"], "--participant-label": ["--participant_label"], "--traces": ["--poses"]}

SCAN = "--axes --orientation --isotope --site"
FOREIGN = "--poses --poses-format --poses-image --poses-times --mr-start --tr --reference"
TRACKING = "--mr --method --frame --surrogate"
MODEL = "--mumap --hardware --norm --labels --names --start --stop --no-align-mumap --no-align-labels --trust"
IMAGE = "--frames --frames-from --voxel --iterations --psf --smooth --calibration --merge --reference-region"
SUBJECT = "--t1 --t1-transform --pet-json --injection --dose-mbq --weight-kg"
ASKED = "--contrast --risk --power --false-positives --subregion-ml --beta --directions --between-subject --test-retest"
PROTOCOL = "--tracer --dose-mbq --weight-kg --start --duration --isotope --suv --sensitivity"
HEAD = "--labels! --names --activity --uptake --mumap --hardware --position"
COUNTS = "--scatter-fraction --randoms-fraction --fwhm --no-tof"
COMMANDS = {  # an exclamation mark makes an option required
    "demo": ("start here: simulate a scan, analyse it and write a report", "--output"),
    "info": ("count a scan's events, and describe it for a bug report", "scan --json --axes --orientation --isotope"),
    "motion": (
        "find the head's pose throughout a scan",
        f"scan --output! {FOREIGN} {TRACKING} --hardware --norm --labels --trust {SCAN}",
    ),
    "recon": (
        "reconstruct an image, undoing the motion in --poses",
        f"scan --output! {FOREIGN} {MODEL} {SUBJECT} {IMAGE} --dicom --compare {SCAN}",
    ),
    "calibrate": (
        "measure the scanner's scale with a uniform phantom, or its axes and scale with the vendor's image",
        f"scan --output! --concentration --image --injection --mumap --hardware --norm --start --stop --no-align-mumap "
        f"--trust {SCAN}",
    ),
    "export": (
        "write motion-corrected sinograms, with their corrections, for STIR and SIRF",
        f"scan --output! --to! {FOREIGN} --mumap --hardware --norm --start --stop --voxel --no-align-mumap --trust "
        f"{SCAN}",
    ),
    "detect": (
        "plan a scan or a study: what each region can show, and the dose and subjects needed",
        f"--output! --scanner! --events {PROTOCOL} {HEAD} {COUNTS} --regions {ASKED}",
    ),
    "audit": (
        "test an image against its raw data",
        f"scan image --output! {MODEL} {FOREIGN} --frames --frames-from --pet-json --injection --spot --spot-mask "
        f"--spot-ml --contrast {SCAN}",
    ),
    "run": (
        "correct a scan: motion, recon and detect together",
        f"scan --output! {MODEL} {FOREIGN} {TRACKING} {SUBJECT} {IMAGE} --dicom {ASKED} {SCAN}",
    ),
    "simulate": (
        "write a list-mode scan of a moving head",
        (
            "--output! --activity --mumap --poses --still --duration --rate --scatter-fraction --randoms-fraction "
            "--scanner --format --seed --study"
        ),
    ),
    "study motion": (
        "the comparison of pose estimators by Gillman et al.",
        "scans --output! --traces! --tr --labels --activity --mumap --rate --seed",
    ),
    "study detectability": (
        "the five figures of Merabet et al.",
        f"--output! --scanner --events {HEAD} {COUNTS} --risk --subregion-ml --directions",
    ),
    "bids": (
        "process a BIDS cohort",
        (
            "bids_dir out_dir level --participant-label --session-label --run-label --freesurfer --names --no-mr "
            f"--scheduler --workers --trust {SCAN} --injection --no-pet-json --frame --start --stop "
            f"{IMAGE} {ASKED}"
        ),
    ),
}
PARAMETERS = {  # each option by the parameter that the library's messages name
    **{keys.get("dest", flag[2:].replace("-", "_")): flag for flag, keys in OPTIONS.items() if flag.startswith("--")},
    **{f"PoseFile.{field}": f"--poses-{field}" for field in ("format", "image", "times")},
    "PoseFile.tr_s": "--tr",
    "PoseFile.start_s": "--mr-start",
    "set_device": "--device",
    "set_threads": "--threads",
}


def with_options(message: str) -> str:
    """A message from the library, with `position_mm=(0, 0, 0)` as --position 0 0 0, and so on."""

    def option(match: re.Match[str]) -> str:
        if match[1] not in PARAMETERS:
            return match[0]
        return " ".join([PARAMETERS[match[1]], *re.findall(r"[\w.+-]+", match[2].removeprefix("=False"))])

    return re.sub(r"`([\w.]+)([^`]*)`", option, message)


class Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that -5% and -2min are values, not options

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def parser() -> Parser:
    style: dict[str, Any] = {"argument_default": argparse.SUPPRESS, "allow_abbrev": False}
    root = Parser(
        prog="petlens", description="Head motion and regional detectability from brain PET list-mode data.", **style
    )
    root.add_argument("--version", **_switch("print the version"))
    root.add_argument("--threads", **OPTIONS["--threads"])
    groups = {"": root.add_subparsers(dest="command", metavar="COMMAND")}
    for name, (summary, options) in COMMANDS.items():
        group, _, last = name.rpartition(" ")
        if group not in groups:
            holder = groups[""].add_parser(
                group, help="repeat a published experiment: motion or detectability", **style
            )
            groups[group] = holder.add_subparsers(dest="kind", required=True)
        command = groups[group].add_parser(
            last, help=summary, description=summary[0].upper() + summary[1:] + ".", **style
        )
        titled = "--output" in options and name != "simulate"
        for word in [*options.split(), *["--title"] * titled, "--threads", "--device"]:
            flag = word.rstrip("!")
            flags = [flag, *ALIASES.get(flag, [])]
            required: dict[str, Any] = {"required": True} if word != flag else {}
            command.add_argument(*flags, **OPTIONS[flag], **required)
    return root
