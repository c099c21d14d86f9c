"""Plants faults one at a time in a copy of the source, and checks that the tests notice: python tests/faults.py [NAME…]

Outside data are hidden, so that every fault must be caught by tests that run anywhere.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The module, the right text, the wrong text, and the words that choose the tests to run.
FAULTS = {
    "mirrored scanner": (
        "core/scanner.py",
        "[-np.sin(angle)",
        "[np.sin(angle)",
        "test_conventions",
    ),
    "order of rotations": (
        "core/poses.py",
        "[-sy, cy * sx, cy * cx, z]",
        "[-sy * cx, sx, cy * cx, z]",
        "pose_convention",
    ),
    "DICOM read as RAS": ("core/volume.py", "np.array([-1, -1, 1])", "np.array([1, 1, 1])", "test_images"),
    "mirrored figure": (
        "report/slices.py",
        "axis).T\n                shown",
        "axis).T[:, ::-1]\n                shown",
        "test_conventions",
    ),
    "attenuation per metre": ("model/attenuation.py", "MM_PER_CM = 10.0", "MM_PER_CM = 100.0", "test_conventions"),
    "reversed time of flight": ("operators/rays.py", "f(0.5) + tof_mm[n]", "f(0.5) - tof_mm[n]", "test_projectors"),
    "inverted pose": (
        "operators/event_lines.py",
        "to_matrices(poses.at(",
        "to_matrices(-poses.at(",
        "run_restores",
    ),
    "dropped randoms": ("model/system.py", "terms.randoms / np", "0 * terms.randoms / np", "randoms_add"),
    "dropped scatter": ("model/system.py", "(values + scatter)", "(values + 0 * scatter)", "run_restores"),
    "binned without a background": ("model/binned.py", "table / passed, target", "0 * table, target", "test_binned"),
    "time of flight binned backward": ("operators/lines.py", "(ahead if dy >= 0 else -ahead)", "ahead", "test_binned"),
    "square law": ("core/scanner.py", "(square * square)", "(square * 4e4)", "test_geometry"),
    "lines to the crystal's middle": (
        "io/listmode/crystals.py",
        "self.depths_mm / 2 - depths_mm",
        "0 * depths_mm",
        "test_geometry",
    ),
    "growth for decay": (
        "core/scan.py",
        "-half_life_s / np.log(2) * np.expm1(-np",
        "half_life_s / np.log(2) * np.expm1(np",
        "hardware_and_decay",
    ),
    "halved standard errors": (
        "tracking/tracker.py",
        "covariance=_unfixed(covariance, self.unfixed))",
        "covariance=_unfixed(covariance / 9, self.unfixed))",
        "tracking_with",
    ),
    "unattenuated information": (
        "detectability/counts.py",
        "gain * model.transmission(*lines)",
        "gain",
        "over_all_bins",
    ),
    "reversed audit": ("auditing/scores.py", "*point_mm, float(z[peak])", "*point_mm, -float(z[peak])", "invented"),
    "swapped asymmetry": ("quantification/asymmetry.py", "2 * (one - other)", "2 * (other - one)", "lesion_alone"),
    "dose not decayed": ("core/scan.py", "2 ** (self.injection_s /", "2 ** (0 /", "ratios_and_suv"),
    "live formula": ("io/tables/delimited.py", '"\'" + text if', "text if", "test_tables"),
}


def is_caught(module, right, wrong, tests):
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(ROOT / "src", Path(folder, "src")) / "petlens" / module
        text = path.read_text(encoding="utf-8")
        assert text.count(right) == 1, f"{module} no longer holds {right!r} once"
        path.write_text(text.replace(right, wrong), encoding="utf-8")
        environment = os.environ | {"PYTHONPATH": str(Path(folder, "src")), "PETLENS_SHARED": folder}
        line = [sys.executable, "-m", "pytest", "-n0", "-qx", "--tb=no", "-rfE", "-k", tests]
        done = subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    print(*(line for line in done.stdout.splitlines() if line.startswith(("FAILED", "ERROR"))))
    return done.returncode == 1


if __name__ == "__main__":
    missed = []
    for name in sys.argv[1:] or FAULTS:
        print(name, end=": ", flush=True)
        if not is_caught(*FAULTS[name]):
            missed.append(name)
    sys.exit(f"Not caught: {', '.join(missed)}" if missed else 0)
