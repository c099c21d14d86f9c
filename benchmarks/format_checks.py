"""GE's files, PETSIRD's releases, a site's axes and the export, each beside a peer or the reference scanner's truth."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
from bench import ROOT, measured_process, timed
from peers import stir_environment
from subjects import SUBJECTS, maps_of, scanned, true_activity, true_levels

import petlens
from petlens.core.compute import each
from petlens.core.poses import clustered, to_matrices
from petlens.core.scanner import TOF_MM_PER_PS
from petlens.imaging.resampling import region_means, resample, smooth
from petlens.io.images.volumes import read_image
from petlens.io.poses.pose_table import write_pose_table
from petlens.io.scans import read_norm

sys.path.append(str(ROOT / "tests"))
import ge_makers as ge
import petsird_versions

CYLINDER_BQ_ML, F18_HALF_LIFE_S = 3000, 6586.2
FLIPS = [x + y + z for x in "RL" for y in "AP" for z in "SI"]
NORM_PARAMETERS = """correct_projdata Parameters :=
input file := span2.hs
output filename := efficiency
use data (1) or set to one (0) := 0
apply (1) or undo (0) correction := 0
Bin Normalisation type := From GE HDF5
Bin Normalisation From GE HDF5 :=
normalisation_filename := norm.h5
End Bin Normalisation From GE HDF5 :=
END :=
"""


def _stir(bench, folder, program, *arguments):
    line = [bench.peers / "bin" / program, *map(str, arguments)]
    return subprocess.run(line, cwd=folder, env=stir_environment(bench), check=True, capture_output=True, text=True)


def _folder(bench):
    (folder := bench.work / "ge").mkdir(exist_ok=True)
    return folder


def _on_signa(bench, name):
    folder, path = scanned(bench, name, replace(SUBJECTS[name], scanner="signa"))
    return folder, petlens.read_scan(path)


def _ge_events(bench, path):
    """STIR numbers crystals backwards, and prints the ring before the crystal, the low end first."""
    scan = petlens.read_scan(path)
    printed = _stir(bench, path.parent, "list_lm_events", "--time", 1, "--coincidence", 1, path).stdout
    theirs, now_ms = [], 0
    for line in printed.splitlines():
        if line.startswith("Time"):
            now_ms = int(re.findall(r"\d+", line)[0])
        elif line.startswith("Coincidence"):
            theirs.append([now_ms, *map(int, re.findall(r"-?\d+", line))])
    events, crystals = scan.read(scan.blocks()), scan.layout[1]
    ends = [
        (crystals - 1 - end.astype(int) % crystals, end // crystals, 0 * end) for end in (events.first, events.second)
    ]
    steps = -np.round(events.tof_mm / (scan.scanner.tof_bin_ps * TOF_MM_PER_PS))
    ours = np.column_stack([np.repeat(scan.start_ms, events.counts), *ends[0], *ends[1], steps])
    print(f"{path.name}: {(ours == np.array(theirs)).all(1).sum():,} of {len(ours):,} events are as STIR lists them")


def _ge_norm(bench):
    """Random factors for every crystal and bin, on the ring differences up to 5."""
    folder, random = _folder(bench), np.random.default_rng(0)
    corrections, geometry = random.uniform(0.7, 1.4, (45, 448)), random.integers(3000, 6000, (16, ge.PLANES, 357))
    norm = read_norm(ge.write_norm(folder / "norm.h5", corrections, geometry))
    keys = {
        "name of data file": "span2.s",
        "originating system": "GE Signa PET/MR",
        "!type of data": "PET",
        "!PET data type": "Emission",
        "applied corrections": "{None}",
        "!number format": "float",
        "!number of bytes per pixel": 4,
        "number of dimensions": 4,
        **{f"matrix axis label [{4 - n}]": name for n, name in enumerate(("segment", "view", "axial coordinate"))},
        "matrix axis label [1]": "tangential coordinate",
        **{f"!matrix size [{4 - n}]": size for n, size in enumerate((5, 224, "{81,85,89,85,81}", 357))},
        "number of time frames": 1,
        "image duration (sec)[1]": 1,
        "image relative start time (sec)[1]": 0,
        "minimum ring difference per segment": "{-5,-3,-1,2,4}",
        "maximum ring difference per segment": "{-4,-2,1,3,5}",
    }
    lines = ["!INTERFILE :=", *(f"{key} := {value}" for key, value in keys.items()), "!END OF INTERFILE :=", ""]
    (folder / "span2.hs").write_text("\n".join(lines))
    (folder / "span2.s").touch()
    (folder / "norm.par").write_text(NORM_PARAMETERS)
    _stir(bench, folder, "correct_projdata", "norm.par")
    theirs = np.fromfile(folder / "efficiency.s", "<f4")
    efficiency, ours = norm.efficiency(petlens.read_scan(folder / "part.BLF").scanner), []
    view, offset = np.indices((224, 357)) - np.reshape([0, 178], (2, 1, 1))
    one, other = (447 - end % 448 for end in (view + offset // 2, view - (offset + 1) // 2 + 224))
    for differences in ((-5, -4), (-3, -2), (-1, 0, 1), (2, 3), (4, 5)):
        least = min(map(abs, differences))
        segment = np.zeros((224, 89 - 2 * least, 357))
        for first, second in ((r, r + d) for d in differences for r in range(45) if 0 <= r + d < 45):
            pairs = ((448 * ring + end).ravel().astype("u4") for ring, end in ((first, one), (second, other)))
            segment[:, first + second - least] += efficiency.of_pairs(*pairs).reshape(224, 357)
        ours.append(segment.ravel())
    print(
        f"norm: {len(theirs):,} bins differ from STIR's by at most "
        f"{np.abs(np.concatenate(ours) / theirs - 1).max():.0e}"
    )


def _study(bench, folder, scan, cylinder_folder, cylinder):
    site = petlens.calibrate(cylinder, concentration=CYLINDER_BQ_ML, **maps_of(cylinder_folder)).site
    poses = petlens.motion(scan).poses
    write_pose_table(saved := bench.work / "scored.tsv", poses)
    print(" ", bench.reference("score_subject.py", saved, folder, folder / "signa.counts.tsv").strip())
    given = {"labels": folder / "labels.nii.gz", "names": folder / "names.tsv", "site": site}
    table = petlens.recon(scan, poses, **maps_of(folder), **given).regional.table.query("volume_ml > 3")
    true = table["index"].map(true_levels(folder)) * 0.5 ** (2700 / F18_HALF_LIFE_S)
    errors, covered = (table["activity"] / true - 1)[true > true.max() / 10], abs(table["activity"] - true)
    print(
        f"  activity: median error {errors.abs().median():.1%}, median {errors.median():+.1%}, "
        f"{(covered < 1.96 * table['activity_se']).mean():.0%} covered",
        flush=True,
    )


def ge_files(bench):
    for name in ("brief_unseen", "brief"):
        (folder, scan), (cylinder_folder, cylinder) = _on_signa(bench, name), _on_signa(bench, "cylinder")
        print(name, "as PETSIRD")
        _study(bench, folder, scan, cylinder_folder, cylinder)
        paths = [
            ge.as_rdf9(_folder(bench) / f"{stem}.BLF", each) for stem, each in (("head", scan), ("even", cylinder))
        ]
        print(name, "as RDF9")
        head, even = (petlens.read_scan(path, "RAI") for path in paths)
        _study(bench, folder, head, cylinder_folder, even)


def ge_beside_stir(bench):
    scan = _on_signa(bench, "brief")[1]
    part = replace(scan, **{name: getattr(scan, name)[:1000] for name in ("start_ms", "prompts", "delayeds", "places")})
    for path in (ge.as_rdf9(_folder(bench) / "part.BLF", part), *sorted(bench.shared.glob("cases/ge_rdf9/[sd]*.BLF"))):
        _ge_events(bench, path)
    _ge_norm(bench)


def petsird_releases(bench):
    (folder := bench.work / "petsird_releases").mkdir(exist_ok=True)
    for version in ("0.7.2", "0.9.1", "0.11.1", "0.12.0"):
        path, theirs = petsird_versions.written_by(version, folder, 2000, 4000)

        def read(path=path):
            scan = petlens.read_scan(path)
            return [each(lambda batch, d=d: scan.read(batch, d), scan.batches(scan.blocks())) for d in (False, True)]

        (seconds, found), same = timed(read, 3), True
        for name, batches in zip(("prompt_events", "delayed_events"), found):
            ours = np.hstack([[part.first, part.second, part.tof_mm / 2 + 175] for part in batches]).T
            same &= np.array_equal(ours, theirs[name])
        ratio = theirs["seconds"] / seconds
        print(
            f"{version}: {'the same' if same else 'OTHER'} events in {seconds:.2f} s, {ratio:.0f} times as fast",
            flush=True,
        )


def _vendor_image(folder, start_s):
    """The true activity at the scan's start, blurred by 5 mm and by the head's motion, on a SIGNA's usual grid."""
    true, grid = true_activity(folder), petlens.Grid.centred((128, 128, 89), 2.78, np.zeros(3))
    matrices, shares = clustered(petlens.PoseFile(folder / "pose.tsv").read().parameters)
    data = sum(share * resample(true.moved(matrix), grid).data for matrix, share in zip(matrices, shares))
    return smooth(petlens.Volume(data * 0.5 ** (start_s / F18_HALF_LIFE_S), grid.affine), 5)


def _calibrated(words, scan, image, folder, true_factor):
    try:
        seconds, found = timed(lambda: petlens.calibrate(scan, image=image, **maps_of(folder)))
    except petlens.InputError as error:
        print(f"{words}: refused: {error}", flush=True)
        return
    off, misfit = found.site.calibration / true_factor - 1, found.facts["The vendor's image"]
    print(
        f"{words}: {found.site.axes}; margin {found.margin:.0f}; factor {off:+.1%}; {seconds:.0f} s; {misfit}",
        flush=True,
    )


def site_axes(bench):
    (folder, scan), (cylinder_folder, cylinder) = _on_signa(bench, "brief_unseen"), _on_signa(bench, "cylinder")
    image, even = _vendor_image(folder, 2700), ge.as_rdf9(_folder(bench) / "even.BLF", cylinder)
    factor, own_factor = (
        petlens.calibrate(each, concentration=CYLINDER_BQ_ML, **maps_of(cylinder_folder)).site.calibration
        for each in (petlens.read_scan(even, "RAI"), cylinder)
    )
    for axes in FLIPS:
        _calibrated(
            f"RDF9 stored as {axes}", ge.as_rdf9(_folder(bench) / "head.BLF", scan, axes), image, folder, factor
        )
    turned = replace(scan, scanner=scan.scanner.turned(to_matrices(np.radians([0, 0, 0, 0, 0, -11]))[:3, :3]))
    shifted = image.moved(to_matrices(np.array([3, -2, 6, 0, 0, 0])))
    _calibrated("turned by 11°, with an image that is 3, -2, 6 mm away", turned, shifted, folder, own_factor)
    for name in ("brief", "unseen02"):
        _calibrated(f"the image of {name}", scan, _vendor_image(scanned(bench, name)[0], 2700), folder, own_factor)
    _calibrated("a cylinder", even, _vendor_image(cylinder_folder, 0), cylinder_folder, factor)
    folder, path = scanned(bench, "cylinder")
    factor = petlens.calibrate(path, concentration=CYLINDER_BQ_ML, **maps_of(folder)).site.calibration
    for name in ("brief_unseen", "brief"):
        folder, path = scanned(bench, name)
        _calibrated(f"{name} on the mMR", path, _vendor_image(folder, 2700), folder, factor)


def exported(bench):
    """A scan with lasting moves of over 10 mm. STIR runs the parameter file as it is."""
    given = {"scan": bench.scan("lasting"), "poses": bench.trace("lasting"), "mumap": bench.head() / "mumap.nii.gz"}
    seconds, folder = timed(lambda: petlens.export(**given).save(bench.work / "exported"))
    stir_s, memory_gb = measured_process(
        [bench.peers / "bin/OSMAPOSL", "osem.par"], cwd=folder, env=stir_environment(bench)
    )
    print(f"export {seconds:.0f} s; STIR {stir_s:.0f} s and {memory_gb:.1f} GB")
    images, regions = (read_image(max(folder.glob("osem_*.hv"))).volume, petlens.recon(**given).image), bench.regions()
    for fwhm_mm in (0, 8):
        theirs, ours = (region_means(smooth(image, fwhm_mm), regions) for image in images)
        apart = (theirs / ours - 1)[large := regions.volumes_ml > 3]
        worst = {int(regions.indices[large][row]): f"{apart[row]:+.1%}" for row in np.argsort(-np.abs(apart))[:5]}
        print(
            f"smoothed by {fwhm_mm} mm: mean {apart.mean():+.1%}, median size {np.median(np.abs(apart)):.1%}, "
            f"{(np.abs(apart) > 0.03).sum()} of {len(apart)} over 3%, {worst}"
        )
