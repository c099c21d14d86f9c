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
from petlens.options import parser, with_options

DEMO_FOLDER = "petlens-demo"
OF_THE_SCAN = "axes", "orientation", "isotope", "pet_json", "injection_s", "dose_mbq", "weight_kg"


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
    fields = asdict(found)
    notes, details = fields.pop("notes"), fields.pop("details")
    for key, value in [*fields.items(), *details.items(), *(("note", note) for note in notes)]:
        print(_one_line(f"{key}: {'n/a' if value is None else value}"))


def _gather_scanners(command: str, options: dict[str, Any]) -> None:
    """Names may be joined by commas; a file's name may hold one."""
    names: list[str] = []
    for given in options["scanner"]:
        names += [given] if given.lower().endswith(".toml") else given.split(",")
    if command == "simulate" and len(names) > 1:
        raise InputError("simulate takes one --scanner")
    options["scanner"] = names[0] if command == "simulate" else names


def _prepare(command: str, options: dict[str, Any]) -> None:
    """Turn the options into the arguments of the command's function."""
    if "threads" in options:
        petlens.set_threads(options.pop("threads"))
    petlens.set_device(options.pop("device", "cpu"))
    if command != "study":
        _gather_pose_file(options)
    if "scan" in options:
        stated = {key: options.pop(key) for key in OF_THE_SCAN if key in options}
        options["scan"] = petlens.read_scan(options["scan"], **stated)
    if "scanner" in options:
        _gather_scanners(command, options)


def _print_result(result: Any, written: Path) -> None:
    for line in [*result.verdicts, *(f"Note: {note}" for note in result.notes), f"Wrote {written}"]:
        print(_one_line(with_options(line)))


def _process_cohort(options: dict[str, Any]) -> None:
    result, output = petlens.bids(**options), Path(options["out_dir"])
    _print_result(result, output / "report.html" if options["level"] == "group" else output)
    if result.failed:
        causes = "; ".join(f"{name}: {cause}" for name, cause in result.failed.items())
        raise InputError(f"{len(result.failed)} of the scans failed: {causes}")


def _perform(command: str, options: dict[str, Any]) -> None:
    from petlens.workflows.results.planned import check_output

    _prepare(command, options)
    if command == "info":
        as_json = options.pop("json", False)
        _print_info(petlens.info(**options), as_json)
        return
    if command == "bids":
        _process_cohort(options)
        return
    output = Path(options.pop("output", DEMO_FOLDER))
    check_output(output, command, options)
    if command == "run":
        options["resume"] = output / ".stages"
    titled = {"title": options.pop("title")} if "title" in options else {}
    result = getattr(petlens, command)(**options)
    result.save(output, **titled)
    if command == "simulate":
        print(_one_line(f"Wrote {output / result.scan_name}"))
    else:
        _print_result(result, output / "report.html")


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
        command = options.pop("command")
        if options.pop("version", False):
            print(f"petlens {petlens.__version__}")
        elif command is None:
            parser().print_help()
        else:
            _perform(command, options)
    except (InputError, OSError) as error:
        print(f"petlens: {_one_line(with_options(str(error)))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("petlens: interrupted", file=sys.stderr)
        return 130
    return 0
