"""List-mode formats that petlens recognises, so as to refuse them by name."""

from pathlib import Path

from petlens.core.errors import InputError
from petlens.io.interfile import Header

REMEDY = "convert it to PETSIRD, which petlens reads"
CLOSED, UNCHECKED = "has no open description", "cannot be checked against another reader"
# Siemens models by the words and numbers of 'originating system', as in STIR's Scanner.cxx.
MODELS = {
    "Biograph Vision Quadra": ("quadra", "1232"),
    "Biograph Vision": ("vision", "1208"),
    "Biograph mCT": ("mct", "2011", "1104"),
    "HRRT": ("hrrt",),
}


def refuse_model(header: Header) -> None:
    words = header.text("originating system").lower().replace("_", " ").split()
    if name := next((name for name, known in MODELS.items() if set(known) & set(words)), None):
        wide = name == "Biograph mCT" and header.number("LM event and tag words format") == 64
        reason = CLOSED if wide or "Vision" in name else UNCHECKED
        raise InputError(
            f"{header.path} is from a Siemens {name}, whose {'64-bit ' * wide}list mode {reason}: {REMEDY}"
        )


def refuse_if_known(path: Path) -> None:
    """For a file that is neither PETSIRD nor HDF5."""
    suffixes = [suffix.lower() for suffix in path.suffixes]
    if suffixes[-1:] in ([".l64"], [".l32"]):
        raise InputError(f"{path} is named as an HRRT list, which {UNCHECKED}: {REMEDY}")
    if suffixes[-1:] == [".blf"]:
        raise InputError(
            f"{path} is named as a GE list but is not HDF5, so it is damaged or older than RDF9, as those of the "
            f"Discovery 690 and 710 are (RDF8): {REMEDY}"
        )
