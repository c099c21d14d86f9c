import io
import json
from subprocess import CalledProcessError

import numpy as np
import petsird
import petsird_versions as releases
import pytest
from makers import PATIENT, SECRETS
from petsird.helpers import get_detection_efficiency

import petlens
from petlens.core.volume import Grid, Volume
from petlens.io.listmode.petsird_schema import read_start
from petlens.io.listmode.yardl import encode

MODULES, ELEMENTS, ENERGIES = 12, 8, 2
EDGES_MM = np.linspace(-150, 150, 11, dtype="f4")


def placed(turn, shift):
    cos, sin = np.cos(turn), np.sin(turn)
    return petsird.RigidTransformation(
        matrix=np.array([[cos, -sin, 0, shift[0]], [sin, cos, 0, shift[1]], [0, 0, 1, shift[2]]], "f4")
    )


def block_scanner():
    """Twelve flat modules of 2 × 4 crystals, with two energy bins and every kind of efficiency."""
    random = np.random.default_rng(0)
    box = petsird.BoxShape(corners=[petsird.Coordinate(c=np.array(corner, "f4") * 4) for corner in np.ndindex(2, 2, 2)])
    crystals = petsird.ReplicatedBoxSolidVolume(
        object=petsird.BoxSolidVolume(shape=box),
        transforms=[placed(0, (200, 4 * i - 4, 4 * j - 8)) for i, j in np.ndindex(2, 4)],
    )
    modules = petsird.ReplicatedDetectorModule(
        object=petsird.DetectorModule(detecting_elements=crystals),
        transforms=[placed(n * np.pi / 6, (0, 0, 0)) for n in range(MODULES)],
    )
    values = [
        np.kron(random.uniform(0.5, 1.5, (ELEMENTS, ELEMENTS)), np.ones((ENERGIES, ENERGIES))).tolist()
        for _ in range(MODULES)
    ]
    efficiencies = petsird.DetectionEfficiencies(
        calibration_factor=1.0,
        detection_bin_efficiencies=[random.uniform(0.5, 1, MODULES * ELEMENTS * ENERGIES).tolist()],
        module_pair_sgidlut=[[[[a - b - 1 for b in range(a + 1)] for a in range(MODULES)]]],
        module_pair_efficiencies_vectors=[
            [[petsird.ModulePairEfficiencies(values=each, sgid=n) for n, each in enumerate(values)]]
        ],
    )
    return petsird.ScannerInformation(
        scanner_geometry=petsird.ScannerGeometry(replicated_modules=[modules]),
        tof_bin_edges=[[petsird.BinEdges(edges=EDGES_MM)]],
        tof_resolution=[[45.0]],
        event_energy_bin_edges=[petsird.BinEdges(edges=np.array([430, 500, 650], "f4"))],
        energy_resolution_at_511=[0.11],
        detection_efficiencies=efficiencies,
    )


def write_with_package(path, blocks=20, events=50, scanner=None, live=1, **exam):
    random, bins = np.random.default_rng(1), MODULES * ELEMENTS * ENERGIES

    def drawn(count):
        pairs = -np.sort(-random.integers(bins, size=(count, 2)))
        return [
            [
                [
                    petsird.CoincidenceEvent(detection_bins=pair, tof_idx=int(random.integers(10)))
                    for pair in pairs.tolist()
                ]
            ]
        ]

    def stream():
        for n in range(blocks):
            when = petsird.TimeInterval(start=5000 + 10 * n, stop=5010 + 10 * n)
            singles = [[petsird.SingleEvent(detection_bin=150, time_offset_in_time_block=70000)]]
            yield petsird.TimeBlock.EventTimeBlock(
                petsird.EventTimeBlock(
                    time_interval=when, single_events=singles, prompt_events=drawn(events), delayed_events=drawn(n)
                )
            )
            yield petsird.TimeBlock.ExternalSignalTimeBlock(
                petsird.ExternalSignalTimeBlock(time_interval=when, signal_id=300, signal_values=[1.5, -2.0])
            )
            yield petsird.TimeBlock.BedMovementTimeBlock(
                petsird.BedMovementTimeBlock(time_interval=when, transform=placed(0, (0, 0, 9)))
            )
            yield petsird.TimeBlock.SinglesHistogramTimeBlock(
                petsird.SinglesHistogramTimeBlock(time_interval=when, singles_per_singles_unit_histogram=[[2**40, 3]])
            )
            alive = petsird.AliveTimeFractions(singles_alive_time_fractions=[np.full(bins, live, "f4")])
            yield petsird.TimeBlock.DeadTimeTimeBlock(
                petsird.DeadTimeTimeBlock(time_interval=when, alive_time_fractions=alive)
            )

    exam = petsird.ExamInformation(patient=petsird.DICOMPatientInformation(patient_id=PATIENT["PatientID"]), **exam)
    with petsird.BinaryPETSIRDWriter(str(path)) as writer:
        writer.write_header(petsird.Header(scanner=scanner or block_scanner(), exam=exam))
        writer.write_time_blocks(stream())
    return path


def read_with_package(path, kind):
    with petsird.BinaryPETSIRDReader(str(path)) as reader:
        reader.read_header()
        blocks = [
            block.value for block in reader.read_time_blocks() if isinstance(block, petsird.TimeBlock.EventTimeBlock)
        ]
    return np.array(
        [[*event.detection_bins, event.tof_idx] for block in blocks for event in getattr(block, kind)[0][0]]
    )


@pytest.fixture
def written(tmp_path):
    return write_with_package(tmp_path / "scan.petsird")


@pytest.mark.parametrize("kind", ["prompt_events", "delayed_events"])
def test_events_equal_the_packages_own(written, kind):
    theirs, scan = read_with_package(written, kind), petlens.read_scan(written)
    ours = scan.read(scan.blocks(), kind == "delayed_events")
    np.testing.assert_array_equal(np.column_stack([ours.first, ours.second]), theirs[:, :2] // ENERGIES)
    np.testing.assert_allclose(ours.tof_mm, EDGES_MM[theirs[:, 2]] + 15)
    assert scan.duration_s == 0.2


def test_geometry_and_axes(written):
    in_file = np.array([2.0, 201.884, -2.0])  # element 1 of module 3, turned by 90°; photons stop 1.884 of 4 mm in
    np.testing.assert_allclose(
        petlens.read_scan(written).scanner.positions_mm[3 * ELEMENTS + 1], in_file * (-1, -1, 1), atol=1e-3
    )
    np.testing.assert_allclose(
        petlens.read_scan(written, "ARI").scanner.positions_mm[3 * ELEMENTS + 1], [201.884, 2, 2], atol=1e-3
    )


def test_efficiencies_are_proportional_to_the_packages(written):
    scan, information = petlens.read_scan(written), block_scanner()
    first, second = -np.sort(-np.random.default_rng(2).integers(MODULES * ELEMENTS, size=(200, 2))).T
    distinct = first != second
    theirs = [
        sum(get_detection_efficiency(information, (0, 0), int(2 * a + i), int(2 * b + j)) for i, j in np.ndindex(2, 2))
        for a, b in zip(first[distinct], second[distinct])
    ]
    ours = scan.efficiency().of_pairs(second[distinct].astype("u4"), first[distinct].astype("u4"))
    np.testing.assert_allclose(ours / ours.sum(), theirs / np.sum(theirs), rtol=1e-4)


def test_another_schema_is_refused_and_a_cut_file_is_read(written, refused):
    content = written.read_bytes()  # it ends with events, small blocks, and a fraction for each detection bin
    written.write_bytes(content[: -400 - 8 * MODULES * ELEMENTS])
    assert petlens.info(written).prompts == 19 * 50
    assert not any(secret.decode() in str(petlens.info(written)) for secret in SECRETS)
    written.write_bytes(content.replace(b"tofIdx", b"tofIdy"))
    assert all(words in refused("info", written) for words in ("unknown schema", "promptEvents", "tofIdy"))


@pytest.mark.parametrize("version", releases.VERSIONS)
def test_each_release_is_read_as_its_own_reader_reads_it(version, tmp_path):
    try:
        path, theirs = releases.written_by(version, tmp_path, 20, 60)
    except CalledProcessError as error:
        if "pip" not in error.cmd:
            raise
        pytest.skip("needs a package index, to install that release of petsird")
    scan = petlens.read_scan(path)
    for name in ("delayed_events", "prompt_events"):
        ours = scan.read(scan.blocks(), name == "delayed_events")
        timing = ours.tof_mm / 2 + releases.TOF_BINS // 2
        np.testing.assert_array_equal(np.column_stack([ours.first, ours.second, timing]), theirs[name])
    efficiencies = scan.efficiency().of_pairs(ours.first[:200], ours.second[:200])
    np.testing.assert_allclose(
        efficiencies / efficiencies.sum(), theirs["efficiencies"] / sum(theirs["efficiencies"]), 1e-4
    )
    assert (scan.duration_s, scan.zero_ms, version.rpartition(".")[0] in scan.format) == (0.2, 700, True)
    assert scan.singles.mean_cps(0, 0.1)[-1] == pytest.approx((5000 + 27) / releases.ELEMENTS / 0.1)
    # As many prompts came at each of the two live fractions, so the mean activity is that of both, made up for.
    model, pairs = petlens.SystemModel.of(scan), (ours.first, ours.second)
    kept = model.during(0, 0.2).detection.of_pairs(*pairs)[0].sum() / model.detection.of_pairs(*pairs)[0].sum()
    assert kept == pytest.approx(0.95 * 2 / (1 / 0.9**2 + 1 / 0.8**2), rel=1e-4)


def test_a_newer_schema_with_more_fields_and_blocks_is_read(written, tmp_path):
    """The header gains a map from text to dates, and there is a new kind of block, of which one comes first."""
    content, old = written.read_bytes(), petsird.PETSIRDReaderBase.schema.encode()
    schema, start = json.loads(old), content.index(old)
    types = {each["name"]: each for each in schema["types"]}
    types["Header"]["fields"].insert(0, {"name": "log", "type": {"map": {"keys": "string", "values": "date"}}})
    types["TimeBlock"]["type"].append({"tag": "Remarks", "type": {"vector": {"items": [None, "string"]}}})
    new, end = json.dumps(schema).encode(), read_start(written)[2]
    header, remarks = b"\x01\x02hi\x85\x03" + content[start + len(old) : end], b"\x01\x06\x02\x00\x01\x03abc"
    (tmp_path / "newer").write_bytes(
        content[:9] + bytes(encode(np.array([len(new)]))) + new + header + remarks + content[end:]
    )
    before, after = (scan.read(scan.blocks()) for scan in map(petlens.read_scan, (written, tmp_path / "newer")))
    np.testing.assert_array_equal(
        [after.first, after.second, after.tof_mm], [before.first, before.second, before.tof_mm]
    )


def test_a_point_source_lands_in_place_whichever_detector_is_first(tmp_path):
    where_mm, grid = np.array([-42.0, 27.0, 18.0]), Grid.centred((3, 3, 3), 1.0, np.array([-42.0, 27.0, 18.0]))
    options = {"still": True, "duration_s": 1, "prompts_per_s": 40e3, "scatter_fraction": 0, "randoms_fraction": 0.05}
    folder = petlens.simulate(activity=Volume(np.ones(grid.shape), grid.affine), scanner="signa", **options).save(
        tmp_path
    )
    scan, theirs = (
        petlens.read_scan(folder / "scan.petsird"),
        read_with_package(folder / "scan.petsird", "prompt_events"),
    )
    events = scan.read(scan.blocks())
    np.testing.assert_array_equal(events.first, theirs[:, 0])
    one, other = scan.scanner.positions_mm[events.first], scan.scanner.positions_mm[events.second]
    by_timing = (one + other) / 2 + events.tof_mm[:, None] * (other - one) / np.linalg.norm(
        other - one, axis=1, keepdims=True
    )
    np.testing.assert_allclose(np.median(by_timing, axis=0), where_mm, atol=1)
    image = petlens.recon(scan, iterations=1).image
    assert (
        np.linalg.norm(image.holding(image.data * (image.data > 0.05 * image.data.max())).centroid_mm() - where_mm) < 1
    )


def coded(value):
    return petsird.DICOMBasicCodeSequence(code_value=value, coding_scheme_designator="SCT")


def test_a_scanner_whose_first_ring_is_at_zero_is_centred(written, tmp_path):
    scanner = block_scanner()
    for transform in scanner.scanner_geometry.replicated_modules[0].transforms:
        transform.matrix[2, 3] += 6
    shifted = petlens.read_scan(write_with_package(tmp_path / "shifted", scanner=scanner))
    np.testing.assert_allclose(shifted.scanner.positions_mm, petlens.read_scan(written).scanner.positions_mm, atol=1e-4)


def test_an_orientation_given_by_its_codes_alone(written, tmp_path):
    lying = petsird.DICOMPatientOrientationInformation(
        patient_gantry_relationship_code_sequence=coded("102541007"),
        patient_orientation_modifier_code_sequence=coded("1240000"),
    )
    feet_first_prone = petlens.read_scan(write_with_package(tmp_path / "turned", patient_orientation=lying))
    expected_mm = petlens.read_scan(written).scanner.positions_mm * (1, -1, -1)
    np.testing.assert_allclose(feet_first_prone.scanner.positions_mm, expected_mm)


def test_empty_module_pair_tables_count_as_one(tmp_path):
    scanner = block_scanner()
    scanner.detection_efficiencies.module_pair_efficiencies_vectors = [[[]]]
    scan = petlens.read_scan(write_with_package(tmp_path / "scan", scanner=scanner))
    crystals = np.reshape(scanner.detection_efficiencies.detection_bin_efficiencies, (-1, ENERGIES)).sum(1)
    first, second = np.arange(8, dtype="u4"), np.arange(48, 56, dtype="u4")
    found, expected = (
        scan.efficiency().of_pairs(first, second),
        crystals[first] * crystals[second],
    )
    np.testing.assert_allclose(found / found.sum(), expected / expected.sum(), rtol=1e-4)


def test_the_exams_clock_and_dose_are_read(tmp_path):
    start, injected = (petsird.DateTime.from_components(2024, 3, 1, 10, minute) for minute in (30, 0))
    drug = petsird.DICOMRadiopharmaceuticalInformation(
        radionuclide_total_dose=200,
        radiopharmaceutical_start_date_time=injected,
        radionuclide_code_sequence=coded("40565003"),
    )
    path = write_with_package(tmp_path / "scan", start_of_acquisition=start, radiopharmaceuticals=[drug])
    found = petlens.read_scan(path).acquisition
    assert (found.start_gmt_s, found.injection_s, found.injected_bq) == (10.5 * 3600, -1800, 2e8)
    assert found.half_life_s == pytest.approx(1222, rel=0.002)


def test_the_files_calibration_gives_bq_per_ml(tmp_path, ball_head):
    """Perfect detectors of area A, 2R apart, count A² / (8πR²) of the annihilations per mm³, per mm of their line."""

    def serialised(header):
        with petsird.BinaryPETSIRDWriter(start := io.BytesIO()) as writer:
            writer.write_header(header)
            writer.write_time_blocks([])
        return start.getvalue()[:-1]

    options = {"still": True, "duration_s": 1, "prompts_per_s": 40e3, "format": "petsird"}
    path = petlens.simulate(activity=ball_head[1], mumap=ball_head[2], **options).save(tmp_path) / "scan.petsird"
    with petsird.BinaryPETSIRDReader(str(path), skip_completed_check=True) as reader:
        header = reader.read_header()
    events, area_mm2 = path.read_bytes()[len(serialised(header)) :], 2 * np.pi * 335 / 504 * 4.0625
    header.scanner.detection_efficiencies.calibration_factor = 0.4 * area_mm2**2 / (8 * np.pi * 335**2)
    path.write_bytes(serialised(header) + events)
    sidecar = petlens.recon(path, mumap=ball_head[2], align_mumap=False, voxel_mm=8, iterations=1).sidecar
    assert sidecar["Units"] == "Bq/mL"
    assert sidecar["DoseCalibrationFactor"] == pytest.approx(1 / (0.4 * 0.967), rel=0.01)


@pytest.mark.parametrize("level", ["MODULE", "ALL"])
def test_singles_histograms_give_the_randoms(tmp_path, level):
    """Two samples of 0.1 s, the second at twice the rates. The window is the 300 mm that the TOF bins span."""
    scanner, by_module = block_scanner(), 800 * (1 + np.arange(MODULES) % 3)
    scanner.singles_histogram_level = petsird.SinglesHistogramLevelType[level]
    scanner.singles_histogram_energy_bin_edges = [petsird.BinEdges(edges=np.array([430, 500, 650], "f4"))]
    scanner.module_singles_unit_idx_lu_ts = [list(range(MODULES))] if level == "MODULE" else []
    with petsird.BinaryPETSIRDWriter(str(path := tmp_path / "scan")) as writer:
        writer.write_header(petsird.Header(scanner=scanner))
        for n in range(2):
            when, counts = petsird.TimeInterval(start=100 * n, stop=100 * n + 100), by_module * (n + 1) // 2
            histogram = petsird.SinglesHistogramTimeBlock(time_interval=when)
            if level == "MODULE":
                histogram.singles_per_singles_unit_histogram = np.column_stack([counts, counts]).tolist()
            else:
                histogram.singles_per_detection_bin_histogram = [np.repeat(counts // ELEMENTS, 2 * ELEMENTS).tolist()]
            prompts = [[[petsird.CoincidenceEvent(detection_bins=[100, 3], tof_idx=4)]]]
            events = petsird.EventTimeBlock(time_interval=when, prompt_events=prompts)
            writer.write_time_blocks(
                [petsird.TimeBlock.EventTimeBlock(events), petsird.TimeBlock.SinglesHistogramTimeBlock(histogram)]
            )
    model, cps = petlens.SystemModel.of(scan := petlens.read_scan(path)), by_module / 0.1
    between_modules = (cps.sum() ** 2 - (cps**2).sum()) / 2
    np.testing.assert_allclose(model.randoms.per_block, 2.0014e-9 * between_modules * 0.1 * np.array([1, 4]), rtol=1e-3)
    assert scan.singles.mean_cps(0, 0.1)[ELEMENTS] == cps[1] / ELEMENTS


def test_dead_time_blocks_are_used_unless_they_only_hold_a_place(tmp_path):
    lossy, blank = (petlens.read_scan(write_with_package(tmp_path / str(live), live=live)) for live in (0.9, 0))
    assert lossy.live_fractions(lossy.blocks()) == pytest.approx(0.9)
    assert blank.live_fractions(blank.blocks()) is None
    assert "head first and supine" in blank.notes[0]
