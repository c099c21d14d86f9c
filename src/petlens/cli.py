"""The command line: options in, one function called, an exit status out."""

import json
import logging
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import petlens
from petlens.core.errors import InputError
from petlens.options import parser

DEMO_FOLDER = "petlens-demo"


def _gather_pose_file(options: dict[str, Any]) -> None:
    """Several options describe one file of poses."""
    described = {"format": "poses_format", "image": "poses_image", "times": "poses_times"}
    if "poses" in options:
        described |= {"tr_s": "tr_s", "start_s": "mr_start_s"}
        options["poses"] = petlens.PoseFile(
            options["poses"], **{field: options.pop(key, None) for field, key in described.items()}
        )
    elif options.keys() & {*described.values(), *(() if "mr" in options else ("tr_s", "mr_start_s"))}:
        raise InputError(
            "--poses-format, --poses-image and --poses-times need --poses; --tr and --mr-start need it or --mr"
        )


def _print_info(found: Any, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(found)))
        return
    for key, value in asdict(found).items():
        for line in value if isinstance(value, list) else [value]:
            print(f"{key.removesuffix('s') if key == 'notes' else key}: {'n/a' if line is None else line}")


def _perform(command: str, options: dict[str, Any]) -> int:
    from petlens.core import compute
    from petlens.io.output import check_folder

    if "threads" in options:
        compute.set_threads(options.pop("threads"))
    compute.set_device(options.pop("device", "cpu"))
    if command != "study":
        _gather_pose_file(options)
    if "axes" in options:
        options["scan"] = petlens.read_scan(options["scan"], options.pop("axes"))
    if "scanner" in options:
        options["scanner"] = [
            name
            for given in options["scanner"]
            for name in ([given] if given.lower().endswith(".toml") else given.split(","))
        ]
        if command == "simulate":
            if len(options["scanner"]) > 1:
                raise InputError("simulate takes one --scanner")
            options["scanner"] = options["scanner"][0]
    if command == "info":
        as_json = options.pop("json", False)
        _print_info(petlens.info(**options), as_json)
        return 0
    output = Path(options["out_dir"] if command == "bids" else options.pop("output", DEMO_FOLDER))
    check_folder(output)
    result = getattr(petlens, command)(**options, **({"resume": output / ".stages"} if command == "run" else {}))
    if command != "bids":
        result.save(output)
    for line in [*getattr(result, "verdicts", []), *(f"Note: {note}" for note in getattr(result, "notes", []))]:
        print(_one_line(line))
    written = (
        result.scan_name if command == "simulate" else "" if options.get("level") == "participant" else "report.html"
    )
    print(_one_line(f"Wrote {output / written}"))
    if failed := getattr(result, "failed", None):
        raise InputError(
            f"{len(failed)} of the scans failed: " + "; ".join(f"{name}: {cause}" for name, cause in failed.items())
        )
    return 0


def _one_line(text: object) -> str:
    """Users' text cannot break the line, or steer the terminal."""
    return " ".join("".join(letter if letter.isprintable() else " " for letter in str(text)).split())


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that unfinished files are cleared away
        logging.disable()  # libraries' own messages would bury the one line that names the cause
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        options = vars(parser().parse_args(arguments))
        if options.pop("version", False):
            print(f"petlens {petlens.__version__}")
            return 0
        if (command := options.pop("command")) is None:
            parser().print_help()
            return 0
        return _perform(command, options)
    except (InputError, OSError) as error:
        print(f"petlens: {_one_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("petlens: interrupted", file=sys.stderr)
        return 130
