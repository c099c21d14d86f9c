#!/usr/bin/env python
"""Photon-by-photon Monte Carlo of a Biograph mMR; writes a PETLINK list-mode scan.

It shares no code or approximation with petlens, so it can serve as truth. Modelled:
positron range, acollinearity, attenuation, Compton scatter, depth of interaction, crystal
mis-assignment, gaps, crystal efficiencies, the energy window, randoms and delayeds, decay,
rigid head motion and, on request, tracer redistribution and a static coil and bed.
Not modelled: dead time, activity outside the images, non-rigid motion.

World coordinates of the images are RAS mm about the isocentre. Needs numpy, numba, nibabel.
"""

import argparse
import json
from pathlib import Path

import nibabel as nib
import numpy as np
from numba import njit, prange

RINGS, CRYSTALS, VIEWS, RADIAL_BINS, MAX_RING_DIFFERENCE = 64, 504, 252, 344, 60
RADIUS_MM, RING_PITCH_MM, CRYSTAL_DEPTH_MM, LSO_PER_MM = 328.0, 4.0625, 20.0, 0.087
HALF_LIFE_S, ACOLLINEARITY_RAD = 6586.2, 0.0037
MAX_AXIAL_COSINE = 0.62  # steeper pairs reach the detector only if both photons scatter
POSE_COLUMNS = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]

kernel = njit(fastmath=True, error_model="numpy", forceinline=True, _nrt=False)  # no reference counting


def address_tables():
    """Crystal pair -> bin within a sinogram, and ring pair -> sinogram; -1 where none."""
    view, radial = np.divmod(np.arange(VIEWS * RADIAL_BINS), RADIAL_BINS)
    radial = radial - RADIAL_BINS // 2
    first = (view + radial // 2) % CRYSTALS
    second = (view - (radial + 1) // 2 + CRYSTALS // 2) % CRYSTALS
    bins = np.full((CRYSTALS, CRYSTALS), -1, np.int32)
    bins[first, second] = np.arange(view.size)
    sinograms = np.full((RINGS, RINGS), -1, np.int32)
    index = 0
    for segment in sorted(range(-MAX_RING_DIFFERENCE, MAX_RING_DIFFERENCE + 1), key=lambda s: (abs(s), s)):
        for low in range(RINGS - abs(segment)):
            sinograms[low + max(-segment, 0), low + max(segment, 0)] = index
            index += 1
    return bins, sinograms


def pose_matrices(table, times_s):
    """3x4 head-to-scanner matrices, linear between the mid-times of a pose table's rows."""
    middle = table["onset"] + table["duration"] / 2
    tx, ty, tz, a, b, c = (np.interp(times_s, middle, table[name]) for name in POSE_COLUMNS)
    sa, ca, sb, cb, sc, cc = np.sin(a), np.cos(a), np.sin(b), np.cos(b), np.sin(c), np.cos(c)
    rows = [
        [cc * cb, cc * sb * sa - sc * ca, cc * sb * ca + sc * sa, tx],
        [sc * cb, sc * sb * sa + cc * ca, sc * sb * ca - cc * sa, ty],
        [-sb, cb * sa, cb * ca, tz],
    ]
    return np.ascontiguousarray(np.moveaxis(np.array(rows), 2, 0))


@njit(cache=True)
def alias_table(weights):
    share = weights * (weights.size / weights.sum())
    alias = np.arange(weights.size)
    small, large = list(np.flatnonzero(share < 1)), list(np.flatnonzero(share >= 1))
    while small and large:
        s, big = small.pop(), large.pop()
        alias[s] = big
        share[big] -= 1 - share[s]
        (small if share[big] < 1 else large).append(big)
    return share.astype(np.float32), alias.astype(np.int32)


@kernel
def uniform(state):
    """SplitMix64 on (0, 1); several times faster here than numpy's generator."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    z = (state[0] ^ (state[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(12)) + 0.5) / 2.0**52


@kernel
def draw(state, share, alias):
    u = uniform(state) * share.size
    i = int(u)
    return i if u - i < share[i] else alias[i]


@njit(_nrt=False)
def pick(state, voxels, share, alias, out):
    for n in range(out.size):
        out[n] = voxels[draw(state, share, alias)]


@kernel
def azimuth(state):
    """Cosine and sine of a uniform angle."""
    a, b, square = 0.0, 0.0, 1.0
    while square >= 1:
        a, b = 2 * uniform(state) - 1, 2 * uniform(state) - 1
        square = a * a + b * b
    return (a * a - b * b) / square, 2 * a * b / square


@kernel
def apply(m, x, y, z, w):
    return (
        m[0, 0] * x + m[0, 1] * y + m[0, 2] * z + m[0, 3] * w,
        m[1, 0] * x + m[1, 1] * y + m[1, 2] * z + m[1, 3] * w,
        m[2, 0] * x + m[2, 1] * y + m[2, 2] * z + m[2, 3] * w,
    )


@kernel
def deflect(state, dx, dy, dz, cosine):
    sine, (u, v) = np.sqrt(1 - cosine * cosine), azimuth(state)
    u, v, flat = sine * u, sine * v, np.sqrt(dx * dx + dy * dy) + 1e-12
    return (
        cosine * dx + (u * dx * dz - v * dy) / flat,
        cosine * dy + (u * dy * dz + v * dx) / flat,
        cosine * dz - u * flat,
    )


@kernel
def hardware_transmission(x, y, dx, dy, dz):
    """A 12-rung birdcage coil of 140 mm radius above a bed plate."""
    a, b = dx * dx + dy * dy, x * dx + y * dy
    reach = b * b - a * (x * x + y * y - 140.0**2)
    passed = np.exp(-0.08 / max(-dy, 0.3)) if dy < 0 else 1.0
    if reach > 0:
        t = (np.sqrt(reach) - b) / a
        if (np.arctan2(y + t * dy, x + t * dx) * 6 / np.pi) % 1 < 0.3:
            passed *= 0.85
    return passed


@kernel
def follow(state, x, y, z, dx, dy, dz, mu, mu_max, to_mu, efficiency, hardware):
    """Track one photon; return its crystal (ring * 504 + crystal, or -1) and whether it scattered."""
    energy, gain = 1.0, 1.0  # in units of 511 keV; attenuation relative to that energy
    i, j, k = apply(to_mu, x, y, z, 1.0)
    di, dj, dk = apply(to_mu, dx, dy, dz, 0.0)
    while mu_max > 0:
        step = -np.log(uniform(state)) / (mu_max * gain)
        i, j, k = i + step * di, j + step * dj, k + step * dk
        if not (0 <= i < mu.shape[0] and 0 <= j < mu.shape[1] and 0 <= k < mu.shape[2]):
            break
        x, y, z = x + step * dx, y + step * dy, z + step * dz
        if uniform(state) * mu_max >= mu[int(i), int(j), int(k)]:
            continue
        while True:  # Klein-Nishina by rejection
            cosine = 2 * uniform(state) - 1
            ratio = 1 / (1 + energy * (1 - cosine))
            if 2 * uniform(state) < ratio * ratio * (ratio + 1 / ratio - 1 + cosine * cosine):
                break
        energy *= ratio
        if energy < 0.66:
            return -1, True
        gain = 1 + 0.5 * (1 - energy)
        dx, dy, dz = deflect(state, dx, dy, dz, cosine)
        di, dj, dk = apply(to_mu, dx, dy, dz, 0.0)

    a, b = dx * dx + dy * dy + 1e-12, x * dx + y * dy
    t = (np.sqrt(b * b - a * (x * x + y * y - RADIUS_MM**2)) - b) / a
    if abs(z + t * dz) > RINGS * RING_PITCH_MM / 2:
        return -1, False
    while True:
        inside = t - np.log(uniform(state)) / LSO_PER_MM
        ex, ey, ez = x + inside * dx, y + inside * dy, z + inside * dz
        if ex * ex + ey * ey < (RADIUS_MM + CRYSTAL_DEPTH_MM) ** 2:
            break
    if abs(ez) > RINGS * RING_PITCH_MM / 2:
        return -1, False
    measured_kev = 511 * (energy + 0.145 / 2.355 * np.sqrt(energy) * np.random.randn())
    if not 430 <= measured_kev <= 610:
        return -1, False
    around = np.arctan2(-ex, ey) * CRYSTALS / (2 * np.pi) + 0.25 * np.random.randn()
    along = RINGS / 2 - ez / RING_PITCH_MM + 0.25 * np.random.randn()
    hit = min(max(int(along), 0), RINGS - 1) * CRYSTALS + int(around + CRYSTALS + 0.5) % CRYSTALS
    passed = efficiency[hit] * (hardware_transmission(x, y, dx, dy, dz) if hardware else 1.0)
    return (hit if uniform(state) < passed else -1), energy < 1


@kernel
def address(one, two, bins, sinograms):
    if bins[one % CRYSTALS, two % CRYSTALS] < 0:
        one, two = two, one
    within, sinogram = bins[one % CRYSTALS, two % CRYSTALS], sinograms[one // CRYSTALS, two // CRYSTALS]
    return -1 if within < 0 or sinogram < 0 else sinogram * (VIEWS * RADIAL_BINS) + within


@njit(fastmath=True, error_model="numpy", _nrt=False)
def annihilate(state, origins, to_world, to_mu, mu, mu_max, detector, out, counts):
    """Emit a photon pair from each voxel of `origins`; write the coincidences to `out`."""
    bins, sinograms, efficiency, _, _, hardware = detector
    n = 0
    for packed in origins:
        i, j, k = (packed >> 20) - 0.5, (packed >> 10 & 1023) - 0.5, (packed & 1023) - 0.5
        x, y, z = apply(to_world, i + uniform(state), j + uniform(state), k + uniform(state), 1.0)
        x, y, z = x + uniform(state) - 0.5, y + uniform(state) - 0.5, z + uniform(state) - 0.5
        dz, (dx, dy) = MAX_AXIAL_COSINE * (2 * uniform(state) - 1), azimuth(state)
        dx, dy = np.sqrt(1 - dz * dz) * dx, np.sqrt(1 - dz * dz) * dy
        if dz * z < 0:  # the photon likelier to miss goes first
            dx, dy, dz = -dx, -dy, -dz
        one, one_scattered = follow(state, x, y, z, dx, dy, dz, mu, mu_max, to_mu, efficiency, hardware)
        if one < 0:
            continue
        dx, dy, dz = deflect(state, -dx, -dy, -dz, 1 + ACOLLINEARITY_RAD**2 * np.log(uniform(state)))
        two, two_scattered = follow(state, x, y, z, dx, dy, dz, mu, mu_max, to_mu, efficiency, hardware)
        word = address(one, two, bins, sinograms) if two >= 0 else -1
        if word >= 0:
            out[n] = word | 1 << 30
            n += 1
            counts[1 if one_scattered or two_scattered else 0] += 1
    return n


@njit(cache=True, parallel=True)
def acquire(ticks, seeds, decays, randoms, late, to_world, to_mu, source, mu, detector, out):
    """Fill one row of `out` with the words of each millisecond; return its counts by kind."""
    voxels, share, alias = source
    bins, sinograms, efficiency, singles_share, singles_alias, hardware = detector
    mu_max = mu.max()
    counts = np.zeros((ticks.size, 4), np.int64)  # trues, scatters, randoms, delayeds
    for m in prange(ticks.size):
        state = seeds[m : m + 1].copy()
        np.random.seed(state[0] >> np.uint64(32))
        origins = np.empty(np.random.poisson(decays[m]), np.int32)
        early = np.random.binomial(origins.size, 1 - late[m])
        pick(state, voxels, share[0], alias[0], origins[:early])
        pick(state, voxels, share[1], alias[1], origins[early:])
        parts = (bins, sinograms, efficiency, singles_share, singles_alias, hardware)
        n = 1 + annihilate(state, origins, to_world[m], to_mu[m], mu, mu_max, parts, out[m, 1:], counts[m])
        for delayed in range(2):
            for _ in range(np.random.poisson(randoms[m])):
                word = -1
                while word < 0:
                    one, two = draw(state, singles_share, singles_alias), draw(state, singles_share, singles_alias)
                    word = address(one, two, bins, sinograms)
                out[m, n] = word | (1 - delayed) << 30
                n += 1
                counts[m, 2 + delayed] += 1
        np.random.shuffle(out[m, 1:n])
        out[m, 0] = 1 << 31 | ticks[m]
    return counts


def header(name, duration_s, words):
    segments = ",".join(str(64 - abs(d)) for d in sorted(range(-60, 61), key=abs))
    return f"""!INTERFILE:=
!originating system:=2008
%SMS-MI header name space:=PETLINK bin address
!data offset in bytes:=0
name of data file:={name}
!type of data:=PET
%study date (yyyy:mm:dd):=2020:01:01
%study time (hh:mm:ss GMT+00:00):=12:00:00
isotope name:=F-18
isotope gamma halflife (sec):={HALF_LIFE_S}
isotope branching factor:=0.97
radiopharmaceutical:=FDG
%patient orientation:=HFS
PET data type:=Emission
data format:=CoincidenceList
start horizontal bed position (mm):=0
start vertical bed position (mm):=0
number of energy windows:=1
%energy window lower level (keV) [1]:=430
%energy window upper level (keV) [1]:=610
number of rings:=64
distance between rings (cm):=0.40625
gantry crystal radius (cm):=32.8
bin size (cm):=0.20445
%number of TOF time bins:=1
image duration (sec):={duration_s:g}
%total listmode word counts:={words}
%LM event and tag words format (bits):=32
%timing tagwords interval (msec):=1
%axial compression:=1
%maximum ring difference:=60
%number of projections:=344
%number of views:=252
%number of segments:=121
%segment table:={{{segments}}}
%comment:=simulated
"""


def simulate(args):
    rng = np.random.default_rng(args.seed)
    activity, mumap = nib.load(args.activity), nib.load(args.mumap)
    images = [activity.get_fdata(), nib.load(args.activity_end or args.activity).get_fdata()]
    emitting = np.nonzero((images[0] > 0) | (images[1] > 0))
    tables = [alias_table(np.maximum(image[emitting], 0)) for image in images]
    source = (
        (emitting[0] << 20 | emitting[1] << 10 | emitting[2]).astype(np.int32),
        *(np.stack(part) for part in zip(*tables)),
    )
    mu = (mumap.get_fdata() / 10).astype(np.float32)
    world_to_mu = np.linalg.inv(mumap.affine)
    world_to_mu[:3, 3] += 0.5

    efficiency = np.minimum(0.92 * (1 + 0.04 * rng.standard_normal((RINGS, CRYSTALS))), 1)
    efficiency[:, ::9] = 0
    singles = efficiency * np.linspace(0.85, 1.15, RINGS)[:, None]  # brighter toward the body
    detector = (*address_tables(), efficiency.ravel(), *alias_table(singles.ravel()), args.hardware)
    poses = dict.fromkeys(["onset", "duration", *POSE_COLUMNS], np.zeros(1))
    if args.poses:
        poses = np.genfromtxt(args.poses, names=True, ndmin=1)

    def run(ticks, decays_per_ms, randoms_per_ms):
        times_s = (ticks + 0.5) / 1000
        head = np.zeros((ticks.size, 4, 4))
        head[:, :3], head[:, 3, 3] = pose_matrices(poses, times_s), 1
        left = 0.5 ** (times_s / HALF_LIFE_S)
        out = np.zeros((ticks.size, int(args.rate / 250) + 2000), np.uint32)
        seeds = rng.integers(2**64, size=ticks.size, dtype=np.uint64)
        counts = acquire(
            ticks, seeds, decays_per_ms * left, randoms_per_ms * left**2, times_s / args.duration,
            head @ activity.affine, world_to_mu @ np.linalg.inv(head), source, mu, detector, out,
        )  # fmt: skip
        return out[np.arange(out.shape[1]) <= counts.sum(1)[:, None]], counts.sum(0)

    yield_per_decay = run(np.zeros(1000, np.int64), 2000.0, 0.0)[1].sum() / 2e6  # a pilot run sets the rate
    randoms_per_ms = args.rate / 1000 * args.randoms_fraction
    decays_per_ms = (args.rate / 1000 - randoms_per_ms) / yield_per_decay
    data, total, words = Path(f"{args.output}.l"), np.zeros(4, np.int64), 0
    data.parent.mkdir(parents=True, exist_ok=True)
    end_ms = round(args.duration * 1000)
    with data.open("wb") as file:
        for start in range(0, end_ms, 2000):
            chunk, counts = run(np.arange(start, min(start + 2000, end_ms)), decays_per_ms, randoms_per_ms)
            chunk.astype("<u4").tofile(file)
            total, words = total + counts, words + chunk.size
    Path(f"{data}.hdr").write_text(header(data.name, args.duration, words))
    truth = dict(zip(["trues", "scatters", "randoms", "delayeds"], total.tolist()))
    truth["initial_decays_per_s"] = round(1000 * decays_per_ms / MAX_AXIAL_COSINE)
    Path(f"{args.output}.truth.json").write_text(json.dumps(truth))
    print(truth)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--activity", required=True, help="NIfTI, any units")
    parser.add_argument("--activity-end", help="NIfTI on the same grid: the distribution drifts linearly to it")
    parser.add_argument("--mumap", required=True, help="NIfTI, 1/cm")
    parser.add_argument("--poses", help="a pose table; default: no motion")
    parser.add_argument("--duration", type=float, default=60, help="s")
    parser.add_argument("--rate", type=float, default=300e3, help="prompts per second at the start")
    parser.add_argument("--randoms-fraction", type=float, default=0.2, help="of the prompts, at the start")
    parser.add_argument("--hardware", action="store_true", help="add a static coil and bed, in no mu-map")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", required=True, help="prefix of .l, .l.hdr and .truth.json")
    simulate(parser.parse_args())
