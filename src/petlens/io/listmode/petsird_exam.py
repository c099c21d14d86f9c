"""What a PETSIRD exam says of the study. Nothing that identifies the patient is taken from it."""

from typing import Any

from petlens.core import isotopes
from petlens.core.errors import InputError
from petlens.core.isotopes import BQ_PER_MBQ, DAY_S, Isotope
from petlens.core.scan import Acquisition

# DICOM's context groups 21 and 20: by meaning, SNOMED CT code, and the retired SNOMED code that older files hold.
ENTRIES = {"HF": ("head", "102540008", "F-10470"), "FF": ("feet", "102541007", "F-10480")}
POSTURES = {"S": ("supine", "40199007", "F-10340"), "P": ("prone", "1240000", "F-10310")}


def _decoded(sequence: Any, known: dict[str, tuple[str, str, str]], kind: str) -> str | None:
    """The key whose code or meaning a code sequence holds, or None if the sequence is empty."""
    code, meaning = sequence.codeValue.strip(), sequence.codeMeaning.strip().lower()
    found = {key for key, (word, *codes) in known.items() if code in codes or meaning.startswith(word)}
    if len(found) > 1:
        raise InputError(f"the code and the meaning of the patient's {kind} contradict each other: give `orientation`")
    if not found and (code or meaning):
        words = " nor ".join(word for word, *_ in known.values())
        raise InputError(
            f"the patient's {kind} is neither {words}: name the directions of the scanner's axes with `axes`"
        )
    return found.pop() if found else None


def orientation_of(exam: Any) -> str | None:
    """Such as HFS; None if the exam says nothing of it."""
    if (lying := getattr(exam, "patientOrientation", None)) is None:
        return None
    gantry = getattr(lying, "patientGantryRelationshipCodeSequence", None)  # 0.10 has another name for it
    entry = _decoded(gantry or lying.patientEquipmentRelationshipCodeSequence, ENTRIES, "entry")
    posture = _decoded(lying.patientOrientationModifierCodeSequence, POSTURES, "posture")
    return (entry or "HF") + (posture or "S") if entry or posture else None


def _seconds(moment_ns: int | None) -> float | None:
    """Since 1970 in UTC. A time that was never set reads as 0."""
    return moment_ns // 1_000_000 / 1000 if moment_ns else None


def _positive(value: float) -> float | None:
    return float(value) if 0 < value < 1e30 else None


def _isotope(drugs: list[Any]) -> Isotope | None:
    sequences = [drug.radionuclideCodeSequence for drug in drugs]
    found = {isotopes.named(text) for each in sequences for text in (each.codeValue, each.codeMeaning)} - {None}
    if len(found) > 1:
        names = " and ".join(sorted(str(each.name) for each in found if each))
        raise InputError(f"its exam names both {names}: say which isotope it is with `isotope`")
    return found.pop() if found else None


def acquisition_of(exam: Any, isotope: Isotope | None) -> Acquisition:
    """`isotope` is the user's, in place of the exam's. A dose is taken only from a study with one injection.

    Before version 0.10, an exam holds only the start time.
    """
    if exam is None:
        return Acquisition(isotope=isotope)
    start_s, drugs = _seconds(exam.startOfAcquisition), getattr(exam, "radiopharmaceuticals", [])
    tracer = dose_mbq = injected_s = None
    if len(drugs) == 1:
        tracer = drugs[0].radiopharmaceuticalCodeSequence.codeMeaning or None
        dose_mbq, injected_s = (
            _positive(drugs[0].radionuclideTotalDose),
            _seconds(drugs[0].radiopharmaceuticalStartDateTime),
        )
    return Acquisition(
        isotope=isotope or _isotope(drugs),
        tracer=tracer,
        injected_bq=dose_mbq and dose_mbq * BQ_PER_MBQ,
        injection_s=round(injected_s - start_s, 3) if injected_s and start_s else None,
        start_gmt_s=start_s and start_s % DAY_S,
        weight_kg=_positive(exam.patient.patientsWeight) if hasattr(exam, "patient") else None,
    )
