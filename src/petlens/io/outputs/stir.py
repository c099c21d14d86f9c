"""Sinograms, an image and a parameter file for STIR and SIRF.

STIR knows lines by their view, segment, axial position and offset on a ring scanner. Motion-corrected lines belong to
no real scanner, so the header describes one that is made up to fit them: so wide that a segment's lines have one slope,
and with offsets that are evenly spaced. Its axes are those of a patient lying head first and supine, whatever
the scan's.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from petlens.core.compute import Array
from petlens.core.volume import MM_PER_CM, Grid, Volume

SPAN = 25  # ring differences in a segment. At the usual slopes, the scanner then has a radius of 80 cm
SUBSETS, ITERATIONS = 21, 7
START = """!INTERFILE :=
!imaging modality := PT
name of data file := {name}
!version of keys := STIR6.0
!GENERAL DATA :=
!GENERAL IMAGE DATA :=
!type of data := PET
patient orientation := head_in
patient rotation := supine
imagedata byte order := LITTLEENDIAN
!PET STUDY (General) :=
!PET data type := {kind}
!number format := float
!number of bytes per pixel := 4
"""
END = "number of time frames := 1\n!END OF INTERFILE :=\n"
PARAMETERS = """OSMAPOSLParameters :=
; Run `OSMAPOSL osem.par` in this folder.
; The mean counts are (line integral + additive) / multiplicative.
objective function type := PoissonLogLikelihoodWithLinearModelForMeanAndProjData
PoissonLogLikelihoodWithLinearModelForMeanAndProjData Parameters :=
  input file := prompts.hs
  additive sinogram := additive.hs
  Bin Normalisation type := From ProjData
  Bin Normalisation From ProjData :=
    normalisation projdata filename := multiplicative.hs
  End Bin Normalisation From ProjData :=
  projector pair type := Separate Projectors
  Projector Pair Using Separate Projectors Parameters :=
{forward}{back}  End Projector Pair Using Separate Projectors Parameters :=
  recompute sensitivity := 1
  use subset sensitivities := 1
End PoissonLogLikelihoodWithLinearModelForMeanAndProjData Parameters :=
initial estimate := start.hv
; Voxels that are hardly seen start at 0, and must stay there.
enforce initial positivity condition := 0
output filename prefix := osem
number of subsets := {subsets}
number of subiterations := {updates}
save estimates at subiteration intervals := {updates}
End :=
"""
PROJECTOR = """    {way} projector type := Matrix
    {way} Projector Using Matrix Parameters :=
      Matrix type := Ray Tracing
      Ray tracing matrix parameters :=
      End Ray tracing matrix parameters :=
      ; The blur that moving and binning the events adds. It holds none of the scanner's own.
      {when} data processor := Separable Gaussian
      Separable Gaussian Filter Parameters :=
        x-dir filter FWHM (in mm) := {across_mm:.2f}
        y-dir filter FWHM (in mm) := {across_mm:.2f}
        z-dir filter FWHM (in mm) := {along_mm:.2f}
      End Separable Gaussian Filter Parameters :=
    End {way} Projector Using Matrix Parameters :=
"""


def _listed(numbers: Array) -> str:
    return "{" + ",".join(map(str, numbers.tolist())) + "}"


@dataclass(frozen=True)
class SinogramLayout:
    """The layout of tables over lines about the isocentre, as (views, slopes, offsets, heights): all odd in number.

    With angles from RAS's x axis, view v runs at (v + ½) π / views. Offsets and heights are `step_mm` apart.
    """

    shape: tuple[int, ...]
    slope_step: float
    step_mm: float

    @property
    def grid(self) -> Grid:
        """That of STIR's images. It is wider than the sinograms, or STIR would warn of each line that grazes it."""
        side = self.shape[2] + 2
        return Grid.centred((side, side, self.shape[3]), self.step_mm, np.zeros(3))

    def _header(self, name: str) -> str:
        (views, slopes, offsets, heights), pitch_mm = self.shape, 2 * self.step_mm
        middles = SPAN * (np.arange(slopes) - slopes // 2)
        keys = {
            "applied corrections": "{arc correction}",
            "number of dimensions": 4,
            "matrix axis label [4]": "segment",
            "!matrix size [4]": slopes,
            "matrix axis label [3]": "view",
            "!matrix size [3]": views,
            "matrix axis label [2]": "axial coordinate",
            "!matrix size [2]": _listed(np.full(slopes, heights)),
            "matrix axis label [1]": "tangential coordinate",
            "!matrix size [1]": offsets,
            "minimum ring difference per segment": _listed(middles - SPAN // 2),
            "maximum ring difference per segment": _listed(middles + SPAN // 2),
            "Scanner parameters": "",
            "Scanner type": "userdefined",
            "Number of rings": middles[-1] + SPAN + heights,
            "Number of detectors per ring": 2 * views,
            "Inner ring diameter (cm)": SPAN * pitch_mm / self.slope_step / MM_PER_CM,
            "Average depth of interaction (cm)": 0,
            "Distance between rings (cm)": pitch_mm / MM_PER_CM,
            "Default bin size (cm)": self.step_mm / MM_PER_CM,
            "View offset (degrees)": 0,
            "Maximum number of non-arc-corrected bins": offsets,
            "Default number of arc-corrected bins": offsets,
            "end scanner parameters": "",
            "effective central bin size (cm)": self.step_mm / MM_PER_CM,
        }
        lines = "".join(f"{key} := {value}\n" for key, value in keys.items())
        return START.format(name=name, kind="Emission") + lines + END

    def write(self, path: Path, table: Array) -> None:
        """`path` is the header's. STIR's axes are opposite to RAS, and its views start a quarter of a turn on.

        A view that this takes past half a turn comes back with its offsets and slopes reversed.
        """
        path.write_text(self._header(path.with_suffix(".s").name), encoding="ascii")
        middle = self.shape[0] // 2
        with path.with_suffix(".s").open("wb") as file:
            for segment in range(self.shape[1]):
                views = np.concatenate([table[middle:, segment], table[:middle, -1 - segment, ::-1]])
                np.ascontiguousarray(views[..., ::-1].swapaxes(1, 2), "<f4").tofile(file)


def write_image(path: Path, image: Volume) -> None:
    """One on `Sinograms.grid`."""
    sizes = "".join(
        f"matrix axis label [{axis}] := {label}\n!matrix size [{axis}] := {size}\n"
        f"scaling factor (mm/pixel) [{axis}] := {side_mm:g}\n"
        for axis, label, size, side_mm in zip((1, 2, 3), "xyz", image.grid.shape, image.grid.voxel_mm)
    )
    start = START.format(name=path.with_suffix(".v").name, kind="Image")
    path.write_text(f"{start}number of dimensions := 3\n{sizes}{END}", encoding="ascii")
    np.ascontiguousarray(image.data[::-1, ::-1, ::-1].T, "<f4").tofile(path.with_suffix(".v"))


def write_parameters(path: Path, across_mm: float, along_mm: float) -> None:
    """For OSEM with a resolution model of these FWHMs."""
    blur = {"across_mm": across_mm, "along_mm": along_mm}
    forward, back = (
        PROJECTOR.format(way=way, when=when, **blur) for way, when in (("Forward", "Pre"), ("Back", "Post"))
    )
    text = PARAMETERS.format(forward=forward, back=back, subsets=SUBSETS, updates=SUBSETS * ITERATIONS)
    path.write_text(text, encoding="ascii")
