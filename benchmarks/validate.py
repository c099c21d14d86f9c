"""Accuracy against the independent reference scanner. docs/validation.md holds the figures that this prints."""

from audit_checks import denoiser, honest, honest_frames, sizes
from bench import Bench, NeedsData
from binned_checks import binned
from cohort_check import cohort
from detect_checks import information, paper, timed_information
from format_checks import exported, ge_beside_stir, ge_files, petsird_releases, site_axes
from geometry_checks import geometry
from guard_checks import guards, guards_design
from image_checks import audit, audit_long, audit_own, recon
from motion_checks import bound, mr, regression, study, tracker
from plan_checks import own, protocol, repeated
from real_events import real
from regional_checks import activity, asymmetry, kinetics, misplaced, short_frames, t1
from stir_checks import stir
from subject_checks import arrival, binding, brief, hour

MOTION = regression, tracker, brief, arrival, hour, binding, bound, real, mr, study
PLANS = information, timed_information, paper, own, protocol, repeated
IMAGES = recon, binned, geometry, stir
AUDITS = honest, honest_frames, sizes, denoiser, audit, audit_long, audit_own
REGIONS = activity, misplaced, short_frames, kinetics, asymmetry, t1
INPUTS = guards, guards_design, cohort
FORMATS = ge_beside_stir, ge_files, petsird_releases, site_axes, exported
CHECKS = {check.__name__: check for check in (*MOTION, *PLANS, *IMAGES, *AUDITS, *REGIONS, *INPUTS, *FORMATS)}


if __name__ == "__main__":
    bench, names = Bench.from_arguments(__doc__, CHECKS)
    for name in names:
        print(f"# {name}")
        try:
            CHECKS[name](bench)
        except NeedsData as error:
            print(f"Skipped: {error}")
