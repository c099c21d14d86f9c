"""The labels of FreeSurfer's standard segmentations, so that they need no table of names."""

from collections.abc import Collection

SIDED = {
    "Cerebral-White-Matter": (2, 41),
    "Cerebral-Cortex": (3, 42),
    "Lateral-Ventricle": (4, 43),
    "Inf-Lat-Vent": (5, 44),
    "Cerebellum-White-Matter": (7, 46),
    "Cerebellum-Cortex": (8, 47),
    "Thalamus": (10, 49),
    "Caudate": (11, 50),
    "Putamen": (12, 51),
    "Pallidum": (13, 52),
    "Hippocampus": (17, 53),
    "Amygdala": (18, 54),
    "Accumbens-area": (26, 58),
    "VentralDC": (28, 60),
    "vessel": (30, 62),
    "choroid-plexus": (31, 63),
}
MIDLINE = {
    14: "3rd-Ventricle",
    15: "4th-Ventricle",
    16: "Brain-Stem",
    24: "CSF",
    72: "5th-Ventricle",
    77: "WM-hypointensities",
    80: "non-WM-hypointensities",
    85: "Optic-Chiasm",
    130: "AirCavity",
    165: "Skull",
    172: "Vermis",
    173: "Midbrain",
    174: "Pons",
    175: "Medulla",
    251: "CC_Posterior",
    252: "CC_Mid_Posterior",
    253: "CC_Central",
    254: "CC_Mid_Anterior",
    255: "CC_Anterior",
    257: "CSF-ExtraCerebral",
    258: "Head-ExtraCerebral",
}
GYRI = (
    "unknown bankssts caudalanteriorcingulate caudalmiddlefrontal corpuscallosum cuneus entorhinal fusiform "
    "inferiorparietal inferiortemporal isthmuscingulate lateraloccipital lateralorbitofrontal lingual "
    "medialorbitofrontal middletemporal parahippocampal paracentral parsopercularis parsorbitalis parstriangularis "
    "pericalcarine postcentral posteriorcingulate precentral precuneus rostralanteriorcingulate rostralmiddlefrontal "
    "superiorfrontal superiorparietal superiortemporal supramarginal frontalpole temporalpole transversetemporal insula"
)
PARCELS = {1000: "ctx-lh", 2000: "ctx-rh", 3000: "wm-lh", 4000: "wm-rh"}
NAMES = {
    **{label: f"{side}-{name}" for name, pair in SIDED.items() for side, label in zip(("Left", "Right"), pair)},
    **MIDLINE,
    **{first + n: f"{prefix}-{gyrus}" for first, prefix in PARCELS.items() for n, gyrus in enumerate(GYRI.split())},
}
UNNAMED = {9, 29, 48, 61, 78, 79, 81, 82, 5001, 5002, *range(1000, 5000), *range(11000, 13000)}


def is_freesurfer(labels: Collection[int]) -> bool:
    """A whole segmentation: both hippocampi and putamina, and no label that FreeSurfer would not give."""
    return {*SIDED["Hippocampus"], *SIDED["Putamen"]} <= set(labels) <= NAMES.keys() | UNNAMED
