"""Our image of a still reference scan beside STIR's OSEM, which is given our corrections as span-11 sinograms."""

import re

import numpy as np
from bench import measured_process
from geometry_checks import fitted_truth
from peers import stir_environment, stir_seconds

import petlens
from petlens.core.compute import each
from petlens.imaging.resampling import region_means, resample, smooth
from petlens.io.images.nifti import read_nifti
from petlens.io.listmode import petlink

PLANES = np.array([27, 49, 71, 93, 115, 127, 115, 93, 71, 49, 27])
RADIAL, VOXEL_MM, SIDE, ITERATIONS = slice(172 - 72, 172 + 72), np.array([2.08626, 2.08626, 2.03125]), 131, 8
OSEM = f"""OSMAPOSLParameters :=
objective function type := PoissonLogLikelihoodWithLinearModelForMeanAndProjData
PoissonLogLikelihoodWithLinearModelForMeanAndProjData Parameters :=
input file := prompts.hs
additive sinogram := additive.hs
Bin Normalisation type := From ProjData
Bin Normalisation From ProjData :=
normalisation projdata filename := divisors.hs
End Bin Normalisation From ProjData :=
projector pair type := Matrix
Projector Pair Using Matrix Parameters :=
Matrix type := Ray Tracing
Ray tracing matrix parameters :=
number of rays in tangential direction to trace for each bin := 5
End Ray tracing matrix parameters :=
End Projector Pair Using Matrix Parameters :=
recompute sensitivity := 1
use subset sensitivities := 1
xy output image size (in pixels) := {SIDE}
End PoissonLogLikelihoodWithLinearModelForMeanAndProjData Parameters :=
output filename prefix := osem
number of subsets := 21
number of subiterations := {{updates}}
save estimates at subiteration intervals := {{saved_every}}
End :=
"""


def _corrections(model, blocks):
    """The true counts per unit of line integral, and the background counts, by plane, view and radial bin."""
    first, second = petlink.ring_pairs().T.astype(int)
    group = (np.abs(second - first) + 5) // 11
    segment = 5 + np.sign(second - first) * group
    planes = np.cumsum([0, *PLANES])[segment] + first + second - np.maximum(11 * group - 5, 0)
    bins = np.arange(petlink.PLANE_BINS).reshape(252, 344)[:, RADIAL]

    def summed(plane):
        addresses = (np.flatnonzero(planes == plane)[:, None] * petlink.PLANE_BINS + bins.ravel()).ravel().astype("u4")
        events = petlens.Events(*petlink.decode(addresses, delayed=True), np.zeros(1), np.array([len(addresses)]))
        terms = model.terms(events)
        trues = model.exposure(blocks) * terms.gain * model.transmission(terms.starts_mm, terms.ends_mm)
        return np.reshape([trues, trues * model.background(terms)], (2, -1, *bins.shape)).sum(1)

    return np.stack(each(summed, range(PLANES.sum())), 1)


def stir_osem(bench, scan, likelihood, iterations, saved_every=1):
    """The seconds that STIR takes to histogram a scan and to reconstruct it. Its corrections come free, from us."""
    binning_s = stir_seconds(bench, scan)
    folder, (trues, background) = bench.work / "stir", _corrections(likelihood.model, likelihood.blocks)
    by_segment = [np.split(table, np.cumsum(PLANES)[:-1]) for table in (trues, background)]
    trues, background = (np.concatenate([part.swapaxes(0, 1) for part in parts], axis=None) for parts in by_segment)
    tables = {
        "prompts": np.fromfile(folder / "all_f1g1d0b0.s", "<f4").reshape(-1, 344)[:, RADIAL].ravel() * (trues > 0),
        "divisors": 1 / trues.clip(1e-20),
        "additive": background / trues.clip(1e-20),
    }
    header = re.sub(
        r"(size \[1\] *:=).*", rf"\1 {RADIAL.stop - RADIAL.start}", (folder / "template_span11.hs").read_text()
    )
    for name, table in tables.items():
        table.astype("<f4").tofile(folder / f"{name}.s")
        (folder / f"{name}.hs").write_text(header.replace("template_span11", name))
    (folder / "osem.par").write_text(OSEM.format(updates=21 * iterations, saved_every=saved_every))
    line = [bench.peers / "bin/OSMAPOSL", "osem.par"]
    return binning_s, measured_process(line, cwd=folder, env=stir_environment(bench))[0]


def _stir_images(bench, scan, likelihood):
    stir_osem(bench, scan, likelihood, ITERATIONS)
    folder = bench.work / "stir"
    affine = np.diag([*-VOXEL_MM, 1])  # STIR's x, y and z point left, back and to the feet
    affine[:3, 3] = VOXEL_MM * (SIDE // 2, SIDE // 2, 63)
    for iteration in range(1, ITERATIONS + 1):
        paths = [folder / f"osem_{21 * (iteration - 1) + subset + 1}.v" for subset in range(21)]
        images = [
            np.fromfile(path, "<f4").reshape(127, SIDE, SIDE).T / VOXEL_MM[0] for path in paths
        ]  # lengths in voxels
        for words, data in (("last", images[-1]), ("mean", np.mean(images, axis=0))) if iteration % 2 == 0 else ():
            yield f"iteration {iteration}, its {words} update", petlens.Volume(data.astype("f4"), affine)


def stir(bench):
    scan, regions, truth = bench.scan("still100"), bench.regions(), read_nifti(bench.head() / "activity.nii.gz")
    mumap, brain = bench.head() / "mumap.nii.gz", regions.labels.holding(regions.labels.data > 0)
    ours, large = petlens.recon(scan, mumap=mumap).image, regions.volumes_ml > 3

    def quality(image):
        """Resolution from a fit of the blurred truth, and noise as what that fit leaves, over the brain's mean."""
        fwhm_mm, mask = fitted_truth(image, truth, brain)[0], resample(brain, image.grid).data > 0.5
        found, fitted = image.data[mask], resample(smooth(truth, fwhm_mm), image.grid).data[mask]
        return f"resolution {fwhm_mm:.2f} mm, noise {(found / found.mean() - fitted / fitted.mean()).std():.1%}"

    print("petlens:", quality(ours))
    for words, theirs in _stir_images(bench, scan, petlens.system_model(scan, mumap=mumap).likelihood()):
        print(f"STIR, {words}: {quality(theirs)}")
        for fwhm_mm in (0, 8):
            one, other = (region_means(smooth(image, fwhm_mm), regions)[large] for image in (ours, theirs))
            apart = np.abs(one / other - 1)
            worst = {int(regions.indices[large][row]): f"{apart[row]:.1%}" for row in np.argsort(-apart)[:3]}
            print(f"  smoothed by {fwhm_mm} mm: median {np.median(apart):.1%}, {(apart > 0.02).sum()} over 2%, {worst}")
