"""The words of a methods paragraph that several commands share, and the works that any of them may cite."""

from collections.abc import Mapping

from petlens.report.content import listed

REFERENCES = {
    "Gillman et al. 2020": "Gillman et al. PCA regression for continuous estimation of head pose in PET/MR. 2020.",
    "Merabet et al. 2024": "Merabet, Sureau and Trouvé. On the local geometry of the PET reconstruction problem. 2024.",
    "Hudson and Larkin 1994": (
        "Hudson HM, Larkin RS. Accelerated image reconstruction using ordered subsets of projection data. IEEE "
        "Trans Med Imaging 13:601–609, 1994."
    ),
    "Joseph 1982": (
        "Joseph PM. An improved algorithm for reprojecting rays through pixel images. IEEE Trans Med Imaging "
        "1:192–196, 1982."
    ),
    "Rahmim et al. 2004": (
        "Rahmim A et al. Motion compensation in histogram-mode and list-mode EM reconstructions: beyond the "
        "event-driven approach. IEEE Trans Nucl Sci 51:2588–2596, 2004."
    ),
    "Watson 2000": (
        "Watson CC. New, faster, image-based scatter correction for 3D PET. IEEE Trans Nucl Sci 47:1587–1594, 2000."
    ),
}
PLACED = {"Attenuation map": "The attenuation map was", "T1": "The T1 was", "Labels": "The labels were"}


def corrections(facts: Mapping[str, str]) -> str:
    """From the facts that the model and its checks gave, so that only steps which were taken are named."""
    sentences = [f"Detection efficiencies came from {facts['Efficiencies']}."]
    if "Randoms" in facts:
        sentences.append(f"Randoms were estimated {facts['Randoms']}.")
    if "Dead time" in facts:
        sentences.append(f"Dead time was corrected {facts['Dead time']}.")
    if "Decay" in facts:
        sentences.append(f"Decay was corrected for {facts['Decay']}.")
    if "Time of flight" in facts:
        sentences.append(f"Times of flight were {facts['Time of flight']}.")
    sentences += [f"{subject} {facts[name].partition(';')[0]}." for name, subject in PLACED.items() if name in facts]
    if "Attenuation map" in facts:
        bodies = ["the head", *["the bed and coils"] * ("Hardware" in facts)]
        sentences.append(
            f"Attenuation was that of {listed(bodies)}. Scatter was a single-scatter simulation (Watson 2000) of "
            f"{listed([*bodies, 'whatever of the map lay beyond the scanner'])}, with an allowance for double scatter, "
            "scaled to the lines that miss the head."
        )
    if "Motion" in facts:
        sentences.append(
            "Each event was moved by its own pose, and the sensitivity averaged over the poses (Rahmim et al. 2004)."
        )
    return " ".join(sentences)
