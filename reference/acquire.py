#!/usr/bin/env python
"""Scan a folder from `subject.py`, photon by photon and in absolute units, on a scanner of flat detector modules.

Beyond `scanner.py`, it models tracer kinetics, a neck that follows the head only in part, a chest outside the field
of view, a coil and bed that attenuate and scatter, end shields, depth layers and time of flight. A scanner's crystal
efficiencies are the same in every scan, so a calibration carries over. Not modelled: dead time, and randoms from
real singles (their rate goes as the square of the activity). The geometries are close to the named scanners', not
copies of them. `mmr` writes PETLINK; the others write PETSIRD, with LPS axes, and need the `petsird` package.
"""

import argparse
import io
import json
from collections import namedtuple
from datetime import datetime, timedelta
from pathlib import Path

import nibabel as nib
import numpy as np
from numba import njit, prange
from scanner import (
    ACOLLINEARITY_RAD,
    LSO_PER_MM,
    address,
    address_tables,
    alias_table,
    apply,
    azimuth,
    deflect,
    draw,
    header,
    kernel,
    pose_matrices,
    uniform,
)

Geometry = namedtuple(
    "Geometry",
    "modules across rings layers radius_mm depth_mm width_mm pitch_mm turn_rad "
    "low_kev high_kev resolution tof_ps bins bin_ps",
)
SCANNERS = {
    "mmr": Geometry(56, 8, 64, 1, 328.0, 20.0, 4.0625, 4.0625, np.pi / 56, 430.0, 610.0, 0.145, 0.0, 1, 5860.0),
    "signa": Geometry(28, 16, 45, 1, 311.8, 25.0, 4.03, 5.56, 0.0, 425.0, 650.0, 0.103, 390.0, 351, 13.02),
    "vision": Geometry(38, 20, 80, 1, 410.0, 20.0, 3.29, 3.29, 0.0, 435.0, 585.0, 0.09, 214.0, 33, 143.2),
    "hrrt": Geometry(8, 72, 104, 2, 234.5, 20.0, 2.4375, 2.4375, 0.0, 400.0, 650.0, 0.17, 0.0, 1, 6000.0),
}
MM_PER_PS, MU_UNIT, BODY_RADIUS_MM, SHIELD_MM, CHUNK_MS = 0.2998, 1e-4, 215.0, 28.0, 500
STOPPED = 0.45  # the share of pairs that real crystals stop and accept, against these
START = datetime(2020, 1, 1, 12)


@kernel
def following(z, neck):
    """How much of the head's motion the body follows at this height."""
    return min(max((z - neck[0]) / (neck[1] - neck[0]), 0.0), 1.0)


@kernel
def attenuation(volume, to_voxel, x, y, z):
    i, j, k = apply(to_voxel, x, y, z, 1.0)
    inside = 0 <= i < volume.shape[0] and 0 <= j < volume.shape[1] and 0 <= k < volume.shape[2]
    return volume[int(i), int(j), int(k)] * MU_UNIT if inside else 0.0


@kernel
def follow(state, x, y, z, dx, dy, dz, undo, matter, g, normals, efficiency):
    """Track one photon; return its crystal or -1, whether it scattered, and the length of its path."""
    body, to_body, hardware, to_hardware, neck, mu_max = matter
    energy, gain, path, half = 1.0, 1.0, 0.0, g.rings * g.pitch_mm / 2
    while True:
        step = -np.log(uniform(state)) / (mu_max * gain)
        px, py, pz = x + step * dx, y + step * dy, z + step * dz
        if px * px + py * py > BODY_RADIUS_MM**2 or not -300 < pz < 190:
            break
        x, y, z, path = px, py, pz, path + step
        (hx, hy, hz), w = apply(undo, x, y, z, 1.0), following(z, neck)
        mu = attenuation(body, to_body, x + w * (hx - x), y + w * (hy - y), z + w * (hz - z))
        if uniform(state) * mu_max >= (mu if mu > 0 else attenuation(hardware, to_hardware, x, y, z)):
            continue
        while True:
            cosine = 2 * uniform(state) - 1
            ratio = 1 / (1 + energy * (1 - cosine))
            if 2 * uniform(state) < ratio * ratio * (ratio + 1 / ratio - 1 + cosine * cosine):
                break
        energy *= ratio
        if energy < g.low_kev / 511 - 0.8 * g.resolution:
            return -1, True, 0.0
        gain = 1 + 0.5 * (1 - energy)
        dx, dy, dz = deflect(state, dx, dy, dz, cosine)

    a, b = dx * dx + dy * dy + 1e-12, x * dx + y * dy
    t = (np.sqrt(b * b - a * (x * x + y * y - g.radius_mm**2)) - b) / a
    if abs(z + t * dz) > half:
        return -1, False, 0.0
    if abs(z) > half:
        entry = (abs(z) - half) / abs(dz)
        if (x + entry * dx) ** 2 + (y + entry * dy) ** 2 > (g.radius_mm - SHIELD_MM) ** 2:
            return -1, False, 0.0
    near = int((np.arctan2(-x - t * dx, y + t * dy) - g.turn_rad) * g.modules / (2 * np.pi) + g.modules + 0.5)
    t, module = 1e9, 0
    for candidate in range(near - 1, near + 2):
        nx, ny = normals[candidate % g.modules, 0], normals[candidate % g.modules, 1]
        if nx * dx + ny * dy > 1e-6 and (g.radius_mm - nx * x - ny * y) / (nx * dx + ny * dy) < t:
            t, module = (g.radius_mm - nx * x - ny * y) / (nx * dx + ny * dy), candidate % g.modules
    nx, ny = normals[module, 0], normals[module, 1]
    travel = -np.log(uniform(state)) / LSO_PER_MM
    if travel * (nx * dx + ny * dy) >= g.depth_mm:  # a second chance: it saves time, and `STOPPED` sets the sensitivity
        travel = -np.log(uniform(state)) / LSO_PER_MM
    x, y, z = x + (t + travel) * dx, y + (t + travel) * dy, z + (t + travel) * dz
    module = int((np.arctan2(-x, y) - g.turn_rad) * g.modules / (2 * np.pi) + g.modules + 0.5) % g.modules
    nx, ny = normals[module, 0], normals[module, 1]
    depth, side = nx * x + ny * y - g.radius_mm, (nx * y - ny * x) / g.width_mm + g.across / 2
    if not 0 <= depth < g.depth_mm or abs(z) >= half or not 0 <= side < g.across:
        return -1, False, 0.0
    if not g.low_kev <= 511 * (energy + g.resolution / 2.355 * np.sqrt(energy) * np.random.randn()) <= g.high_kev:
        return -1, False, 0.0
    column = min(max(int(side + 0.25 * np.random.randn()), 0), g.across - 1)
    ring = min(max(int((half - z) / g.pitch_mm + 0.25 * np.random.randn()), 0), g.rings - 1)
    hit = ((module * g.layers + int(depth / g.depth_mm * g.layers)) * g.across + column) * g.rings + ring
    return (hit if uniform(state) < efficiency[hit] else -1), energy < 1, path + t + travel


@kernel
def encode(one, two, tof_bin, g, bins, sinograms):
    """A PETLINK address where there are `bins`, else two crystals and a TOF bin in one word; -1 if not recorded."""
    per_module = g.layers * g.across * g.rings
    if bins.size:
        first = one % g.rings * 504 + one // per_module * 9 + one // g.rings % 8 + 1
        return np.int64(
            address(first, two % g.rings * 504 + two // per_module * 9 + two // g.rings % 8 + 1, bins, sinograms)
        )
    apart = abs(one // per_module - two // per_module)
    if 4 * min(apart, g.modules - apart) < g.modules or not 0 <= tof_bin < g.bins:
        return np.int64(-1)
    return np.int64(one << 36 | two << 16 | tof_bin if one > two else two << 36 | one << 16 | g.bins - 1 - tof_bin)


@njit(fastmath=True, error_model="numpy", _nrt=False)
def annihilate(state, voxels, decays, to_world, pose, undo, matter, g, detector, cone, out, counts):
    """A Poisson process along one tissue's voxels, with `decays` expected in all."""
    normals, efficiency, bins, sinograms = detector
    place, spacing = 0.0, voxels.size / (decays + 1e-12)
    while (place := place - spacing * np.log(uniform(state))) < voxels.size:
        packed = voxels[int(place)]
        i, j, k = (packed >> 20) - 0.5, (packed >> 10 & 1023) - 0.5, (packed & 1023) - 0.5
        x, y, z = apply(to_world, i + uniform(state), j + uniform(state), k + uniform(state), 1.0)
        (hx, hy, hz), w = apply(pose, x, y, z, 1.0), following(z, matter[4])
        x, y, z = (
            x + w * (hx - x) + uniform(state) - 0.5,
            y + w * (hy - y) + uniform(state) - 0.5,
            z + w * (hz - z) + uniform(state) - 0.5,
        )
        dz, (dx, dy) = cone * (2 * uniform(state) - 1), azimuth(state)
        dx, dy = np.sqrt(1 - dz * dz) * dx, np.sqrt(1 - dz * dz) * dy
        if dz * z < 0:
            dx, dy, dz = -dx, -dy, -dz
        one, one_scattered, one_mm = follow(state, x, y, z, dx, dy, dz, undo, matter, g, normals, efficiency)
        if one < 0:
            continue
        dx, dy, dz = deflect(state, -dx, -dy, -dz, 1 + ACOLLINEARITY_RAD**2 * np.log(uniform(state)))
        two, two_scattered, two_mm = follow(state, x, y, z, dx, dy, dz, undo, matter, g, normals, efficiency)
        if two < 0:
            continue
        late_ps = (one_mm - two_mm) / MM_PER_PS + g.tof_ps / 2.355 * np.random.randn()
        word = encode(one, two, int(np.floor(late_ps / g.bin_ps + g.bins / 2)), g, bins, sinograms)
        if word >= 0:
            out[counts[0] + counts[1]] = word
            counts[1 if one_scattered or two_scattered else 0] += 1


@njit(cache=True, parallel=True)
def acquire(seeds, decays, randoms, poses, undone, source, matter, geometry, detector, singles, cone, out):
    """A row of `out` per millisecond: the prompts, shuffled, then the delayeds. Returns the counts of each kind."""
    voxels, starts, to_world = source
    body, to_body, hardware, to_hardware, neck, mu_max = matter
    normals, efficiency, bins, sinograms = detector
    singles_share, singles_alias = singles
    counts = np.zeros((len(seeds), 4), np.int64)
    for m in prange(len(seeds)):
        state, own = seeds[m : m + 1].copy(), Geometry(*geometry)
        np.random.seed(state[0] >> np.uint64(32))
        for tissue in range(len(starts) - 1):
            own_voxels = voxels[starts[tissue] : starts[tissue + 1]]
            parts, stuff = (normals, efficiency, bins, sinograms), (body, to_body, hardware, to_hardware, neck, mu_max)
            annihilate(
                state,
                own_voxels,
                decays[m, tissue],
                to_world,
                poses[m],
                undone[m],
                stuff,
                own,
                parts,
                cone,
                out[m],
                counts[m],
            )
        n = counts[m, 0] + counts[m, 1]
        for kind in (2, 3):
            counts[m, kind] = np.random.poisson(randoms[m])
            for _ in range(counts[m, kind]):
                word = -1
                while word < 0:
                    one, two = draw(state, singles_share, singles_alias), draw(state, singles_share, singles_alias)
                    word = encode(one, two, int(uniform(state) * own.bins), own, bins, sinograms)
                out[m, n] = word
                n += 1
        np.random.shuffle(out[m, : n - counts[m, 3]])
    return counts


@njit(cache=True)
def petlink_words(first_ms, out, counts):
    words, n = np.empty(counts.sum() + len(counts), np.uint32), 0
    for m in range(len(counts)):
        words[n], total = 1 << 31 | first_ms + m, counts[m].sum()
        for k in range(total):
            words[n + 1 + k] = out[m, k] | (k < total - counts[m, 3]) << 30
        np.random.shuffle(words[n + 1 : n + 1 + total])
        n += 1 + total
    return words.view(np.uint8)


@njit(cache=True)
def petsird_bytes(first_ms, out, counts):
    """A run of event time blocks, as unsigned varints."""
    values = [len(counts)]
    for m in range(len(counts)):
        values += [0, first_ms + m, first_ms + m + 1, 0]
        prompts = counts[m, :3].sum()
        for part in (out[m, :prompts], out[m, prompts : prompts + counts[m, 3]]):
            values += [1, 1, len(part)]
            for word in part:
                values.append(word >> 36)
                values.append(word >> 16 & 0xFFFFF)
                values.append(word & 0xFFFF)
        values += [0, 0]
    data, n = np.empty(4 * len(values), np.uint8), 0
    for value in values:
        while value > 127:
            data[n], value, n = value & 127 | 128, value >> 7, n + 1
        data[n], n = value, n + 1
    return data[:n]


def petsird_start(name, g, efficiency, facts):
    import petsird as p

    def placed(turn, shift):
        c, s = np.cos(turn), np.sin(turn)
        return p.RigidTransformation(matrix=np.column_stack([[c, s, 0], [-s, c, 0], [0, 0, 1], shift]).astype("f4"))

    size = np.array([g.depth_mm / g.layers, g.width_mm, g.pitch_mm])
    corners = [(0, 0, 0), (0, 0, 1), (0, 1, 1), (0, 1, 0), (1, 0, 0), (1, 0, 1), (1, 1, 1), (1, 1, 0)]
    box = p.BoxSolidVolume(
        shape=p.BoxShape(corners=[p.Coordinate(c=(size * corner).astype("f4")) for corner in corners])
    )
    places = [
        size * (layer, column - g.across / 2, g.rings / 2 - ring - 1) + (g.radius_mm, 0, 0)
        for layer, column, ring in np.ndindex(g.layers, g.across, g.rings)
    ]
    module = p.DetectorModule(
        detecting_elements=p.ReplicatedBoxSolidVolume(object=box, transforms=[placed(0, place) for place in places])
    )
    turns = g.turn_rad + 2 * np.pi * np.arange(g.modules) / g.modules - np.pi / 2
    edges_mm = (np.arange(g.bins + 1) - g.bins / 2) * g.bin_ps * MM_PER_PS / 2
    scanner = p.ScannerInformation(
        model_name=f"simulated {name}",
        scanner_geometry=p.ScannerGeometry(
            replicated_modules=[
                p.ReplicatedDetectorModule(object=module, transforms=[placed(turn, (0, 0, 0)) for turn in turns])
            ]
        ),
        collimator_type="NONE",
        tof_bin_edges=[[p.BinEdges(edges=edges_mm.astype("f4"))]],
        tof_resolution=[[(g.tof_ps or g.bin_ps) * MM_PER_PS / 2]],
        event_energy_bin_edges=[p.BinEdges(edges=np.array([g.low_kev, g.high_kev], "f4"))],
        energy_resolution_at_511=[g.resolution],
        prompt_event_policy=p.CoincidencePolicy.REJECT_HIGHER_MULTIPLES,
        delayed_event_policy=p.CoincidencePolicy.REJECT_HIGHER_MULTIPLES,
        detection_efficiencies=p.DetectionEfficiencies(
            calibration_factor=1.0, detection_bin_efficiencies=[efficiency.tolist()]
        ),
    )
    code, meaning = {"F-18": ("77004003", "^18^Fluorine"), "C-11": ("40565003", "^11^Carbon")}[facts["isotope"]]
    isotope = p.DICOMBasicCodeSequence(code_value=code, coding_scheme_designator="SCT", code_meaning=meaning)
    exam = p.ExamInformation(
        modality="PT", radiopharmaceuticals=[p.DICOMRadiopharmaceuticalInformation(radionuclide_code_sequence=isotope)]
    )
    with p.BinaryPETSIRDWriter(stream := io.BytesIO()) as writer:
        writer.write_header(p.Header(scanner=scanner, exam=exam))
        writer.write_time_blocks([])
    return stream.getvalue()[:-1]


def petlink_header(name, words, facts):
    injected = START - timedelta(seconds=facts["start_s"])
    tracer = (
        f"isotope name:={facts['isotope']}\nisotope gamma halflife (sec):={facts['half_life_s']}\n"
        f"isotope branching factor:={facts['branching']}\nradiopharmaceutical:={facts['tracer']}\n"
        f"%tracer injection date (yyyy:mm:dd):={injected:%Y:%m:%d}\n"
        f"%tracer injection time (hh:mm:ss GMT+00:00):={injected:%H:%M:%S}\n"
        f"tracer activity at time of injection (Bq):={facts['dose_bq']:g}\n"
    )
    text = header(name, facts["duration_s"], words)
    return text[: text.index("isotope name")] + tracer + text[text.index("%patient orientation") :]


def as_matter(path):
    image = nib.load(path)
    to_voxel = np.linalg.inv(image.affine)
    to_voxel[:3, 3] += 0.5
    return np.ascontiguousarray(np.round(image.get_fdata(dtype="f4") / 10 / MU_UNIT), np.uint8), to_voxel


def simulate(args):
    folder, g, rng = args.subject, SCANNERS[args.scanner], np.random.default_rng(args.seed)
    facts = json.loads((folder / "subject.json").read_text())
    facts["duration_s"] = min(facts["duration_s"], args.duration)
    indices = list(map(int, (folder / "curves.tsv").read_text().split("\n", 1)[0].split("\t")[1:]))
    curves, tissues = np.loadtxt(folder / "curves.tsv", skiprows=1)[:, 1:], nib.load(folder / "tissues.nii.gz")
    where = np.nonzero(values := np.asarray(tissues.dataobj))
    packed, kinds = (where[0] << 20 | where[1] << 10 | where[2]).astype(np.int32), values[where]
    groups = [packed[kinds == index] for index in indices]
    sizes = np.array([len(group) for group in groups])
    source = (np.concatenate(groups), np.r_[0, sizes.cumsum()], tissues.affine)
    (body, to_body), (hardware, to_hardware) = as_matter(folder / "mumap.nii.gz"), as_matter(folder / "hardware.nii.gz")
    matter = (
        body,
        to_body,
        hardware,
        to_hardware,
        np.array(facts["neck_mm"]),
        max(body.max(), hardware.max()) * MU_UNIT,
    )

    angles = g.turn_rad + 2 * np.pi * np.arange(g.modules) / g.modules
    own = np.random.default_rng(sum(args.scanner.encode()))
    efficiency = (
        0.92
        * (1 + 0.04 * own.standard_normal((g.modules, g.layers * g.across, g.rings)))
        * (1 + 0.02 * own.standard_normal((g.modules, 1, 1)))
    )
    efficiency = np.minimum(efficiency, 1)
    tables = address_tables() if args.scanner == "mmr" else (np.zeros((0, 0), np.int32),) * 2
    detector = (np.c_[-np.sin(angles), np.cos(angles)], efficiency.ravel(), *tables)
    singles = alias_table((efficiency * np.linspace(0.8, 1.2, g.rings)).ravel())
    length_mm = g.rings * g.pitch_mm
    cone = length_mm / np.hypot(length_mm, 2 * g.radius_mm) + 0.2
    volumes_ml = sizes * abs(np.linalg.det(tissues.affine)) / 1000
    trace = np.genfromtxt(args.poses or folder / "pose.tsv", names=True, ndmin=1)

    path = Path(f"{args.output}.l" if args.scanner == "mmr" else f"{args.output}.petsird")
    path.parent.mkdir(parents=True, exist_ok=True)
    per_second = np.zeros((facts["duration_s"], 4), np.int64)
    with path.open("wb") as file:
        if args.scanner != "mmr":
            file.write(petsird_start(args.scanner, g, efficiency.ravel(), facts))
        for first_ms in range(0, facts["duration_s"] * 1000, CHUNK_MS):
            times_s = (first_ms + np.arange(CHUNK_MS) + 0.5) / 1000
            since_s = np.maximum(times_s + facts["start_s"], 0)
            below, share = since_s.astype(int), (since_s % 1)[:, None]
            left = 0.5 ** (since_s / facts["half_life_s"]) * facts["branching"] * (since_s > 0)
            seen_bq = (curves[below] * (1 - share) + curves[below + 1] * share) * volumes_ml * left[:, None]
            shining_mbq = (
                seen_bq.sum(1) + 0.15 * facts["dose_bq"] * left
            ) / 1e6 + 4  # the rest of the body; the crystals' own
            randoms = 0.025 * shining_mbq**2 * g.bins * g.bin_ps / 5860 * (length_mm / g.radius_mm / 0.8) ** 2
            head = np.zeros((CHUNK_MS, 4, 4))
            head[:, :3], head[:, 3, 3] = pose_matrices(trace, times_s), 1
            decays = seen_bq * cone * STOPPED / 1000
            out = np.zeros((CHUNK_MS, int(0.2 * decays.sum(1).max() + 3 * randoms.max()) + 200), np.int64)
            seeds = rng.integers(2**64, size=CHUNK_MS, dtype=np.uint64)
            counts = acquire(
                seeds,
                decays,
                randoms,
                head,
                np.linalg.inv(head),
                source,
                matter,
                tuple(g),
                detector,
                singles,
                cone,
                out,
            )
            file.write((petlink_words if args.scanner == "mmr" else petsird_bytes)(first_ms, out, counts))
            per_second[first_ms // 1000] += counts.sum(0)
        if args.scanner != "mmr":
            file.write(b"\0")
    if args.scanner == "mmr":
        Path(f"{path}.hdr").write_text(petlink_header(path.name, path.stat().st_size // 4, facts))
    np.savetxt(
        f"{args.output}.counts.tsv", per_second, "%d", "\t", header="trues\tscatters\trandoms\tdelayeds", comments=""
    )
    print(dict(zip(["trues", "scatters", "randoms", "delayeds"], per_second.sum(0).tolist())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("subject", type=Path, help="a folder from subject.py")
    parser.add_argument("--scanner", choices=SCANNERS, default="mmr")
    parser.add_argument("--poses", help="a pose table in place of the subject's")
    parser.add_argument("--duration", type=int, default=10**6, help="stop after this many seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "-o", "--output", required=True, help="prefix of the scan, and of .counts.tsv: the true counts of each second"
    )
    simulate(parser.parse_args())
