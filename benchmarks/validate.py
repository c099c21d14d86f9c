"""Accuracy against the independent reference scanner. docs/validation.md holds the figures that this prints."""

from dataclasses import replace

import numpy as np
import pandas as pd
from bench import CASES, HOT_SPOT_MM, TRACES, Bench
from real_events import real
from scipy import ndimage

import petlens
from petlens.core.poses import to_matrices, translation
from petlens.detectability.counts import CountModel
from petlens.detectability.fisher import Patterns
from petlens.detectability.fisher import information as fisher_pass
from petlens.imaging.resampling import region_means, smooth
from petlens.io.mr import read_mr
from petlens.io.nifti import read_nifti, write_nifti
from petlens.io.pose_table import read_pose_table
from petlens.tracking.clock import reference_change
from petlens.tracking.regression import mmd_mm
from petlens.tracking.sinograms import short_frames
from petlens.tracking.tracker import track

SPREAD = "Spread of z beyond counting noise"


def information(bench):
    head, folder = bench.head(), bench.shared / "reference/information"
    counted = pd.read_csv(folder / "information.tsv", sep="\t").set_index("index")["information"]
    options = {
        "activity": head / "activity.nii.gz",
        "mumap": head / "mumap.nii.gz",
        "scanner": "mmr",
        "events": 1e7,
        "scatter_fraction": 0.25,
    }
    found = petlens.detect(folder / "balls.nii.gz", **options).table.set_index("index")["information"]
    print("information over counted:", (found / counted).round(3).to_dict())
    one, other = (petlens.detect(head / "labels.nii.gz", directions=count, **options).table for count in (224, 448))
    change = (other[["information", "sub_information"]] / one[["information", "sub_information"]] - 1).abs().max()
    print("largest change with twice the directions:", change.round(4).to_dict())


def regression(bench):
    scan, truth = petlens.read_scan(bench.scan("40001")), read_pose_table(bench.trace("40001"))
    for method in ("nearest", "rbf", "safe"):
        found = [petlens.motion(scan, truth[phase::28], method=method, frame_s=2).poses for phase in range(0, 28, 2)]
        print(
            method,
            "raw MMD over phases:",
            round(np.mean([bench.score(poses, "40001", 2)["raw_mmd"] for poses in found]), 2),
        )


def tracker(bench, names=(*TRACES, "jerks", "low", "still", "drift", "far", "early")):
    for name in names:
        poses = petlens.motion(bench.scan(name), method="track").poses
        print(
            name,
            {key: round(value, 3) for key, value in bench.score(poses, name).items()},
            "untracked",
            (~poses.tracked).sum(),
        )


def bound(bench):
    """The Cramér–Rao bound on one frame of 300,000 prompts, for a known head, beside the tracker before smoothing."""
    activity, mumap = (read_nifti(bench.head() / f"{name}.nii.gz") for name in ("activity", "mumap"))
    taps, (x, y, z) = np.array([1, -9, 45, 0, -45, 9, -1]) / (60 * 1.5), activity.grid.coordinates_mm()
    gx, gy, gz = (ndimage.correlate1d(activity.data, taps, axis, mode="nearest") for axis in range(3))
    changes = [gx, gy, gz, y * gz - z * gy, z * gx - x * gz, x * gy - y * gx]
    patterns = Patterns(
        activity.grid, [np.argwhere(each) for each in changes], [each[each != 0] for each in changes], np.zeros(6), 6
    )
    scan, points_mm = petlens.read_scan(bench.scan("still")), bench.regions().centroids_mm
    model = CountModel(scan.scanner, activity, mumap, activity.bounds_mm(12), 0.25, 0.2, 56)
    covariance = np.linalg.inv(3e5 * fisher_pass(model, patterns, np.empty((0, 3)), 1.0).fisher)
    errors = np.random.default_rng(0).multivariate_normal(np.zeros(6), covariance, 5000)
    measured = track(scan, short_frames(scan, 1.0))
    found = bench.score(measured.in_scanner(measured.measured), "still")["mmd"]
    print(f"MMD per frame: bound {mmd_mm(errors, 0 * errors, points_mm):.3f}, tracker {found:.3f}")


def tof(bench):
    """The same events from petlens's own simulator, tracked with and without their time of flight."""
    head, points_mm = bench.head(), bench.regions().centroids_mm
    options = {"activity": head / "activity.nii.gz", "mumap": head / "mumap.nii.gz", "poses": bench.trace("40073")}
    if not (path := bench.work / "tof/scan.petsird").exists():
        petlens.simulate(scanner="signa", duration_s=60, prompts_per_s=100e3, **options).save(path.parent)
    scan = petlens.read_scan(path)
    for timing_ps in (scan.scanner.tof_fwhm_ps, None):
        scan.scanner = replace(scan.scanner, tof_fwhm_ps=timing_ps)
        measured = track(scan, short_frames(scan, 1.0))
        truth = read_pose_table(bench.trace("40073")).at(measured.measured.middle_s)
        found = measured.in_scanner(measured.measured), measured.smoothed()
        aligned = [poses.composed(np.eye(4), reference_change(poses.parameters, truth)) for poses in found]
        print(
            "TOF",
            scan.scanner.tof_fwhm_ps,
            "MMD before and after smoothing:",
            [round(mmd_mm(poses.parameters, truth, points_mm), 3) for poses in aligned],
        )
        print(
            "  errors over their standard errors:",
            ((aligned[0].parameters - truth) / aligned[0].standard_errors).std(0).round(2),
        )


def mr(bench):
    """An MR series that is the head's own attenuation plus activity, moved by the trace, over the first 200 s."""
    head, truth = bench.head(), read_pose_table(bench.trace("40001"))
    anatomy = read_nifti(head / "activity.nii.gz")
    grid = petlens.Volume(
        np.zeros((64, 80, 48)), np.array([[3, 0, 0, -90], [0, 3, 0, -130], [0, 0, 3.5, -70], [0, 0, 0, 1.0]])
    ).grid
    soft, random = smooth(anatomy.holding(np.sqrt(anatomy.data)), 3), np.random.default_rng(0)
    volumes = [
        ndimage.affine_transform(
            soft.data, np.linalg.inv(matrix @ soft.affine) @ grid.affine, output_shape=grid.shape, order=1
        )
        for matrix in truth.matrices[:100]
    ]
    series = np.stack(volumes, -1) + random.normal(0, 0.04, (*grid.shape, 100))
    write_nifti(path := bench.work / "bold.nii", petlens.Volume(series.astype("f4"), grid.affine))
    assert len(read_mr([path], 2.0).volumes) == 100
    found = petlens.motion(bench.scan("40001"), mr=path, mr_start_s=0, tr_s=2).poses
    print("raw MMD with MR:", round(bench.score(found.composed(np.eye(4), truth.matrices[0]), "40001")["raw_mmd"], 3))
    for wrong_s in (10, 3600):
        try:
            petlens.motion(bench.scan("40001"), replace(truth[:100], onset_s=truth.onset_s[:100] + wrong_s))
            print(f"a clock wrong by {wrong_s} s was NOT caught")
        except petlens.InputError as error:
            print(error)


def study(bench):
    scans, traces = [bench.scan(name) for name in TRACES], [bench.trace(name) for name in TRACES]
    result = petlens.study("motion", scans=scans, traces=traces, labels=bench.head() / "labels.nii.gz", tr_s=2.86)
    tests = pd.read_csv(result.save(bench.work / "study") / "wilcoxon.tsv", sep="\t")
    print(result.summary.round(2).to_string(), tests[tests["against"].isin(["rbf", "safe"])].to_string(), sep="\n")


def paper(bench):
    """The detectability paper's findings, and what it would take to reach its 30% in the vermis."""
    head, names = bench.head(), bench.shared / "data/atlas/neuromorphometrics_labels.csv"
    options = {"names": names, "activity": head / "activity.nii.gz", "mumap": head / "mumap.nii.gz", "directions": 112}
    result = petlens.study("detectability", labels=head / "labels.nii.gz", **options)
    print(
        *result.verdicts,
        result.table[result.table["name"].str.contains("Verm")][
            ["name", "uptake", "hidden_contrast", "hidden_contrast_taylor"]
        ],
    )
    regions, activity = bench.regions(), read_nifti(options["activity"])
    colder = activity.holding(activity.data * np.where(np.isin(regions.labels.data, (71, 72, 73)), 0.6, 1).astype("f4"))
    changes = (
        {"scanner": "mmr"},
        {"randoms_fraction": 0.5},
        {"scatter_fraction": 0.45},
        {"fwhm_mm": 7},
        {"activity": colder},
    )
    for change in (*changes, {key: value for each in changes[1:] for key, value in each.items()}):
        table = petlens.detect(
            regions, **{"scanner": "truepoint", "events": 3e6, **options, "regions": ["71", "72", "73"], **change}
        ).table
        print(list(change), table["hidden_contrast"].round(3).tolist())


def recon(bench):
    def means(name, head="head", **options):
        regions = bench.regions(head)
        image = petlens.recon(bench.scan(name), **{"mumap": bench.head(head) / "mumap.nii.gz", **options}).image
        found, large = region_means(smooth(image, 9), regions), regions.volumes_ml > 5
        truth = region_means(smooth(read_nifti(bench.head(head) / "activity.nii.gz"), 10), regions)
        errors = np.abs(found / truth * (truth @ regions.volumes_ml) / (found @ regions.volumes_ml) - 1)[large]
        print(f"{name} with {list(options)}: median error {np.median(errors):.2%}, largest {errors.max():.2%}")
        write_nifti(bench.work / f"{name}.pet.nii", image) if not options else None
        return found[large]

    def compare(words, one, other):
        print(f"  {words}: mean {np.abs(one / other - 1).mean():.2%}, largest {np.abs(one / other - 1).max():.2%}")

    still = means("still100")
    compare("correction of a still scan", means("still100", poses=petlens.motion(bench.scan("still100")).poses), still)
    displaced = read_nifti(bench.head() / "mumap.nii.gz").moved(translation(np.array([4.6, -4.6, 4.6])))
    compare("map displaced by 8 mm", means("still100", mumap=displaced), still)
    true = means("lasting", poses=bench.trace("lasting"))
    compare("tracked against true poses", means("lasting", poses=petlens.motion(bench.scan("lasting")).poses), true)
    compare("uncorrected against true poses", means("lasting"), true)
    means("still100b", "head2")
    image = petlens.recon(bench.scan("hot"), mumap=bench.head() / "mumap.nii.gz").image
    print(
        "hot spot off by, mm:",
        (image.holding(np.maximum(image.data - 0.4 * image.data.max(), 0)).centroid_mm() - HOT_SPOT_MM).round(2),
    )


def audit(bench):
    head, regions = bench.head(), bench.regions()
    truth, options = read_nifti(head / "activity.nii.gz"), {"mumap": head / "mumap.nii.gz"}

    def test(words, name, image, **more):
        result = petlens.audit(bench.scan(name), image, **(options | more))
        z = result.z.data[result.z.data != 0]
        print(
            f"{words}: sd of z {z.std():.2f}, largest |z| {np.abs(z).max():.1f}, {result.facts[SPREAD]}, shift "
            f"{result.shift_mm:.1f} mm,",
            result.findings.head(3).round(2).to_numpy().tolist(),
            result.spots,
        )
        return result

    test("truth", "still100", truth)
    test("truth smoothed by 8 mm", "still100", smooth(truth, 8))
    test("own reconstruction", "still100", petlens.recon(bench.scan("still100"), **options).image)
    test("truth moved by 4 mm", "still100", truth.moved(to_matrices([0, 4, 0, 0, 0, 0])))
    balls = petlens.Regions(read_nifti(bench.shared / "reference/information/balls.nii.gz"))
    assert balls.labels.data.shape == regions.labels.data.shape
    for index, centre_mm in zip(balls.indices, balls.centroids_mm):
        for factor in (1.25, 0.8, 1.15) if index in (60, 142) else ():
            image = truth.holding(truth.data * np.where(balls.labels.data == index, factor, 1).astype("f4"))
            test(f"ball {index} at {centre_mm.round()} times {factor}", "still100", image, spots_mm=[centre_mm])


def audit_seeds(bench):
    for name in ("still100b", "lasting", *(name for name in CASES if name.startswith("seed"))):
        head, trace = bench.head(CASES[name].head), CASES[name].trace
        result = petlens.audit(
            bench.scan(name), head / "activity.nii.gz", mumap=head / "mumap.nii.gz", poses=trace and bench.trace(trace)
        )
        z = result.z.data[result.z.data != 0]
        print(
            f"{name}: {len(result.findings)} findings, sd of z {z.std():.2f}, largest |z| "
            f"{np.abs(z).max():.1f}, {result.facts[SPREAD]}"
        )


CHECKS = {
    check.__name__: check
    for check in (information, regression, tracker, bound, real, tof, mr, study, paper, recon, audit, audit_seeds)
}

if __name__ == "__main__":
    bench, names = Bench.from_arguments(__doc__, CHECKS)
    for name in names:
        print(f"# {name}")
        CHECKS[name](bench)
