"""Detectability, against counted events and against its paper."""

import numpy as np
import pandas as pd

import petlens
from petlens.io.images.nifti import read_nifti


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


def paper(bench):
    """The detectability paper's findings, and what it would take to reach its 30% in the vermis."""
    head, names = bench.head(), bench.shared / "data/atlas/neuromorphometrics_labels.csv"
    options = {"names": names, "activity": head / "activity.nii.gz", "mumap": head / "mumap.nii.gz", "directions": 112}
    result = petlens.study("detectability", labels=head / "labels.nii.gz", **options)
    vermis = result.table[result.table["name"].str.contains("Verm")]
    print(*result.verdicts, vermis[["name", "uptake", "hidden_contrast", "hidden_contrast_taylor"]])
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
