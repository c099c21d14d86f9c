"""Regional activity against the reference scanner's true curves, on a head and seeds that played no part in the design.

Poses are tracked, maps and labels are registered, and Bq/mL come from the cylinder, unless a line says otherwise.
"""

import json
from dataclasses import replace
from functools import cache

import nibabel as nib
import numpy as np
import pandas as pd
from anatomy import simulated_t1
from subjects import HOUR_FRAMES, SUBJECTS, maps_of, scanned, true_levels

import petlens
from petlens.core.poses import brain_points_mm, displacement_mm, translation
from petlens.io.images.nifti import read_nifti, write_nifti

CYLINDER_BQ_ML, LARGE_ML = 3000, 3
TRACERS = {"brief_unseen": 0, "arrival_fdg": 60, "arrival_unseen": 60, "arrival_amyloid": 60}  # and each window's start
NUCLEI = [11, 12, 50, 51]  # the caudates and putamina


@cache
def _site(bench, scanner):
    folder, scan = scanned(bench, "cylinder", replace(SUBJECTS["cylinder"], scanner=scanner))
    result = petlens.calibrate(scan, concentration=CYLINDER_BQ_ML, **maps_of(folder))
    print(f"{scanner}: {result.verdicts[0]}")
    return result.site


@cache
def _tracked(scan):
    return petlens.motion(scan).poses


def _recon(bench, name, scanner="mmr", true_poses=False, **options):
    folder, scan = scanned(bench, name, replace(SUBJECTS[name], scanner=scanner))
    given = {"labels": folder / "labels.nii.gz", "names": folder / "names.tsv", "site": _site(bench, scanner)}
    poses = folder / "pose.tsv" if true_poses else _tracked(scan)
    return folder, petlens.recon(scan, poses, **maps_of(folder), **(given | options))


def _with_truth(folder, table):
    """The table with each row's `true` activity, decay-corrected to the scan's start."""
    facts, table, levels = (
        json.loads((folder / "subject.json").read_text()),
        table.dropna(subset="index"),
        cache(true_levels),
    )
    decayed = 0.5 ** (facts["start_s"] / facts["half_life_s"])
    return table.assign(
        true=[
            levels(folder, row.frame_start, row.frame_end)[row.index] * decayed for row in table.itertuples(index=False)
        ]
    )


def _total(table, column, pattern=""):
    rows = table[table["name"].str.contains(pattern)]
    return rows[column] @ rows["volume_ml"] / rows["volume_ml"].sum()


def _report(words, folder, result):
    table = _with_truth(folder, result.regional.table)
    large = table[table["volume_ml"] > LARGE_ML]
    errors = {column: np.median(np.abs(large[column] / large["true"] - 1)) for column in ("activity", "mean")}
    z = (large["activity"] - large["true"]) / large["activity_se"]
    line = (
        f"{words}, {sum(result.sidecar['Prompts']) / 1e6:.0f} M: median error {errors['activity']:.1%} "
        f"(image {errors['mean']:.1%}), coverage {(np.abs(z) < 1.96).mean():.0%} of {len(z)}, "
        f"all regions {_total(table, 'activity') / _total(table, 'true') - 1:+.1%}"
    )
    if table["name"].str.contains("ctx").any():
        found, shown, true = (
            _total(table, column, "ctx") / _total(table, column, "Cerebral-White")
            for column in ("activity", "mean", "true")
        )
        line += f", cortex over white matter {found / true - 1:+.1%} (image {shown / true - 1:+.0%})"
    print(line, flush=True)
    return table


def activity(bench):
    for name, start_s in TRACERS.items():
        _report(name, *_recon(bench, name, start_s=start_s))
    for scanner in ("signa", "vision", "hrrt"):
        _report(f"brief_unseen on {scanner}", *_recon(bench, "brief_unseen", scanner))


def misplaced(bench):
    """With the true poses, whose reference position is that of the labels."""
    labels, found = read_nifti(scanned(bench, "brief_unseen")[0] / "labels.nii.gz"), []
    for shift_mm, align in ((0, False), (1, False), (1, True)):
        moved = labels.moved(translation(np.full(3, shift_mm / 3**0.5)))
        made = _recon(bench, "brief_unseen", true_poses=True, labels=moved, align_labels=align)
        table = _report(f"labels {shift_mm} mm out, {'registered' if align else 'left there'}", *made)
        found.append(table["activity"][(table["volume_ml"] > LARGE_ML) & ~table["name"].str.contains("Ventricle")])
        change = np.abs(found[-1] / found[0] - 1)
        print(f"  change from the first: median {change.median():.1%}, largest {change.max():.1%}")


def short_frames(bench, name="arrival_unseen", start_s=240):
    """Also sets the errors against the spread of ten frames, each less its straight line."""
    whole, parts = (_recon(bench, name, start_s=start_s, frames=frames)[1] for frames in ("30", "10x3"))
    table = whole.regional.table
    large = ((table["volume_ml"] > LARGE_ML) & ~table["name"].str.contains("Ventricle")).to_numpy()
    for column in ("activity", "mean"):
        values, errors = (parts.regional.curves(key).to_numpy()[:, 2:] for key in (column, f"{column}_se"))
        apart = (values.mean(0) / table[column] - 1)[large]
        left = np.polyfit(np.arange(10), values[:, large], 1, full=True)[1] / 8
        print(
            f"{column}, {sum(parts.sidecar['Prompts']) / 1e6:.1f} M: ten frames over one: all regions "
            f"{values.mean(0) @ table['volume_ml'] / (table[column] @ table['volume_ml']) - 1:+.2%}, median size "
            f"{apart.abs().median():.2%}, largest {apart.abs().max():.1%}; spread over standard error "
            f"{np.sqrt(np.mean(left / (errors[:, large] ** 2).mean(0))):.2f}"
        )


def _binding_potential(curves, weights):
    """NiftyPAD's simplified reference tissue model. It weights residuals, and not their squares."""
    from niftypad import kt, models

    times_s = curves[["frame_start", "frame_end"]].to_numpy().T.round().astype(int)
    course = kt.interpt1(kt.dt2mft(times_s), curves["reference"].to_numpy(), times_s)
    return models.srtmb(curves["putamen"].to_numpy().copy(), times_s, course, (2e-4, 1e-2), 512, np.sqrt(weights))["bp"]


def kinetics(bench):
    wanted = {"merge": {"putamen": "*putamen"}, "reference_region": "*cerebellum*cortex"}
    folder, result = _recon(bench, "hour_unseen", frames=HOUR_FRAMES, **wanted)
    table, saved = _with_truth(folder, result.regional.table), result.save(bench.work / "hour") / "kinetics"
    for start_s, frame in table[table["volume_ml"] > LARGE_ML].groupby("frame_start"):
        z = (frame["activity"] - frame["true"]) / frame["activity_se"]
        print(f"  {start_s:.0f} s: z {z.mean():+.2f} ± {z.std():.2f}, negative {(frame['activity'] < 0).sum()}")
    _report("all frames", folder, result)
    weights = pd.read_csv(saved / "weights.tsv", sep="\t")["weights"].to_numpy()
    curves = {column: pd.read_csv(saved / f"{column}_tacs.tsv", sep="\t") for column in ("activity", "mean")}
    parts = {"putamen": "Putamen", "reference": "Cerebellum-Cortex"}
    true = {
        key: [_total(rows, "true", words) for _, rows in table.groupby("frame_start")] for key, words in parts.items()
    }
    curves["true"] = curves["mean"].assign(**true)
    print(
        "putamen's binding potential:",
        {key: round(_binding_potential(each, weights), 3) for key, each in curves.items()},
    )


def asymmetry(bench):
    head = bench.head("head2")
    given = {"mumap": head / "mumap.nii.gz", "labels": head / "labels.nii.gz", "names": head / "uptake.tsv"}

    def report(scan, **options):
        result = petlens.recon(scan, **given, **options)
        pairs = result.regional.asymmetry
        print(
            f"{sum(result.sidecar['Prompts']) / 1e6:.0f} M: {pairs['p'].count()} pairs,",
            f"z ± {pairs['z'].std():.2f}, named",
            pairs[pairs["p"] < 0.05].round(3).to_numpy().tolist(),
            flush=True,
        )
        return result.regional.table

    report(bench.scan("hippocampus"), poses=_tracked(bench.scan("hippocampus")))
    report(bench.scan("symmetric"))
    table = pd.concat(report(bench.scan("symmetric"), start_s=33 * part, frames="33") for part in range(10))
    regions = table[table["volume_ml"] > LARGE_ML].groupby("name")
    for column in ("mean", "activity"):
        ratios = regions[column].var() / regions[f"{column}_se"].mean() ** 2
        print(f"{column}: spread of the ten over standard error {np.sqrt(ratios.mean()):.2f}")


def t1(bench):
    """With four nuclei alone, so that the labels cannot help. The poses are the true ones, which fix the truth."""
    import nitransforms

    for seed, (name, start_s) in enumerate(
        (*list(TRACERS.items())[::2], ("arrival_amyloid", 60), ("hour_unseen", 1800))
    ):
        folder = scanned(bench, name)[0]
        (image, matrix), labels = simulated_t1(folder, 90 + seed), read_nifti(folder / "labels.nii.gz")
        write_nifti(path := bench.work / "t1.nii", image)
        few = labels.holding(labels.data * np.isin(labels.data, NUCLEI)).moved(matrix)
        result = _recon(bench, name, true_poses=True, start_s=start_s, t1=path, labels=few)[1]
        points_mm, saved = (
            brain_points_mm(labels.holding(labels.data > 0).centroid_mm()),
            result.save(bench.work / f"t1 {name}"),
        )
        _report(f"{name}: {displacement_mm(result.to_t1, matrix, points_mm):.2f} mm off; four nuclei", folder, result)
        ours = nib.load(saved / "pet_t1w.nii.gz").get_fdata()
        for ending, kind in {"lta": "fs", "tfm": "itk"}.items():
            transform = nitransforms.linear.load(saved / f"pet_to_t1w.{ending}", fmt=kind, reference=path)
            theirs = nitransforms.resampling.apply(transform, saved / "pet.nii.gz", order=1).get_fdata()
            print(f"  {ending}: nitransforms is {np.abs(theirs - ours).mean() / ours.mean():.4%} from pet_t1w")
