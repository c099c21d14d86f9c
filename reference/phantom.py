#!/usr/bin/env python
"""Build an FDG head around a real brain atlas in MNI space and lay it in the scanner.

Writes activity, mumap (1/cm) and labels as NIfTI in RAS mm about the isocentre, and
uptake.tsv. Uptake is a model: grey matter 4 (spread between regions), white matter 1,
scalp 0.6. Needs numpy, scipy, nibabel.
"""

import argparse
import csv
import re
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

UPTAKE_BY_NAME = [
    (r"vent(?!ral)|csf|vessel|plexus", 0.1),
    (r"white|^wm|^cc_|chiasm|hypoint", 1.0),
    (r"stem|ventral_?dc|pallid", 2.2),
    (r"hippoc|amygd|entorh", 2.8),
    (r"cerebel|verm", 3.3),
    (r"putamen|caudate", 4.6),
    (r"", 4.0),
]
HEAD_CENTRE_MNI_MM = np.array([0.0, -18.0, 5.0])


def build(args):
    rng = np.random.default_rng(args.seed)
    shape = np.ceil(np.array([192, 240, 252]) / args.voxel).astype(int)
    affine = np.diag([args.voxel] * 3 + [1.0])
    affine[:3, 3] = HEAD_CENTRE_MNI_MM + np.array([0, 0, -24]) - (shape - 1) / 2 * args.voxel
    atlas = nib.load(args.atlas)
    labels = ndimage.affine_transform(
        np.asarray(atlas.dataobj, np.int16), np.linalg.inv(atlas.affine) @ affine, output_shape=shape, order=0
    )
    x, y, z = np.indices(shape) * args.voxel + affine[:3, 3, None, None, None]

    def ellipsoid(centre, radii):
        return sum(((axis - c) / r) ** 2 for axis, c, r in zip((x, y, z), centre, radii)) < 1

    brain = ndimage.binary_fill_holes(ndimage.gaussian_filter((labels > 0) * 1.0, 4 / args.voxel) > 0.4)
    outside_mm = ndimage.distance_transform_edt(~brain, sampling=args.voxel)
    head = (outside_mm < 14) | ellipsoid((0, 25, -70), (62, 58, 65)) | ellipsoid((0, -30, -120), (55, 55, 110))
    head |= ellipsoid((0, 82, -55), (12, 16, 22))
    air = (ellipsoid((0, 48, -62), (26, 22, 16)) | ellipsoid((0, 0, -110), (11, 8, 50))) & ~brain
    bone = ((outside_mm > 2) & (outside_mm < 8)) | (ellipsoid((0, -35, -120), (16, 14, 60)) & ~brain)
    mumap = np.select([air, bone, head], [0.0, 0.15, 0.096])
    activity = np.select([air, bone, brain, head], [0.0, 0.2, 0.8, 0.6])

    with Path(args.names).open(newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t" if args.names.endswith(".tsv") else ","))
    lines = ["index\tname\tuptake"]
    for row in rows:
        region = labels == int(row["index"])
        if int(row["index"]) and region.any():
            base = next(value for pattern, value in UPTAKE_BY_NAME if re.search(pattern, row["name"].lower()))
            activity[region] = uptake = round(base * (1 + 0.08 * rng.standard_normal()), 3)
            lines.append(f"{row['index']}\t{row['name']}\t{uptake}")

    affine[:3, 3] += np.array(args.offset) - HEAD_CENTRE_MNI_MM
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "uptake.tsv").write_text("\n".join(lines) + "\n")
    for name, image in [("activity", activity.astype("f4")), ("mumap", mumap.astype("f4")), ("labels", labels)]:
        nifti = nib.Nifti1Image(image, affine)
        nifti.set_qform(affine, "scanner")
        nifti.set_sform(affine, "scanner")
        nifti.header.set_xyzt_units("mm")
        nib.save(nifti, args.output / f"{name}.nii.gz")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("atlas")
    parser.add_argument("names", help="table with the columns index and name")
    parser.add_argument("--voxel", type=float, default=1.5, help="mm")
    parser.add_argument(
        "--offset", type=float, nargs=3, default=[4, -12, 6], help="of the head from the isocentre, RAS mm"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", type=Path, required=True)
    build(parser.parse_args())
