"""How a scanner's own axes lie against the patient."""

from dataclasses import dataclass

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError, check_range
from petlens.core.poses import to_matrices
from petlens.core.scanner import ORIENTATIONS

DIRECTIONS = {"R": (1, 0, 0), "L": (-1, 0, 0), "A": (0, 1, 0), "P": (0, -1, 0), "S": (0, 0, 1), "I": (0, 0, -1)}
MOST_OFFSET_MM = 30.0  # between a scanner's centre and the zero of its images. More is the travel of the couch


@dataclass(frozen=True)
class Axes:
    """For a patient who lies head first and supine.

    Attributes:
        letters: where the file's x, y and z point, such as "LPS" for left, posterior and superior.
        turn_deg: a further turn about the body's axis, from the patient's right toward the front.
        offset_mm: where the scanner's centre then lies, in RAS.
    """

    letters: str
    turn_deg: float = 0.0
    offset_mm: tuple[float, float, float] = (0.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        object.__setattr__(self, "letters", self.letters.strip().upper())
        if len(self.letters) != 3 or round(abs(np.linalg.det(self._directions))) != 1:
            raise InputError(
                f"`axes` must be three letters such as LPS: where the file's x, y and z point; not {self.letters[:9]!r}"
            )
        check_range("turn_deg", self.turn_deg, -180, 180)
        check_range("offset_mm", float(np.abs(self.offset_mm).max()), 0, MOST_OFFSET_MM)

    @property
    def _directions(self) -> Array:
        return np.array([DIRECTIONS.get(letter, (0, 0, 0)) for letter in self.letters]).T

    def to_ras(self, orientation: str | None = None) -> Array:
        """The 4 × 4 matrix from the file's axes, about the scanner's centre, to RAS for a patient who lies that way."""
        if (signs := ORIENTATIONS.get(orientation or "HFS")) is None:
            raise InputError("the patient lies on one side: name the directions of the scanner's axes with `axes`")
        matrix = to_matrices(np.array([*self.offset_mm, 0, 0, np.radians(self.turn_deg)]))
        matrix[:3, :3] = matrix[:3, :3] @ self._directions
        return np.diag([*signs, 1]) @ matrix

    @classmethod
    def of(cls, to_ras: Array, orientation: str | None = None) -> "Axes":
        """The inverse of `to_ras`, with the letters that leave the least turn. A tilt is dropped."""
        matrix = np.diag([*ORIENTATIONS[orientation or "HFS"], 1]) @ to_ras
        nearest = min(along_the_bore(), key=lambda axes: np.abs(axes.to_ras() - matrix)[:3, :3].sum())
        turn = matrix[:3, :3] @ nearest._directions.T
        turn_deg = np.degrees(np.arctan2(turn[1, 0] - turn[0, 1], turn[0, 0] + turn[1, 1]))
        x, y, z = matrix[:3, 3].round(1).tolist()
        return cls(nearest.letters, round(float(turn_deg), 1) + 0.0, (x + 0.0, y + 0.0, z + 0.0))

    def __str__(self) -> str:
        turned = f", turned by {self.turn_deg:g}°" * bool(self.turn_deg)
        return self.letters + turned + f", centred at {self.offset_mm} mm" * any(self.offset_mm)


def along_the_bore() -> list[Axes]:
    """The 16 ways to name axes whose z is that of the bore."""
    planes = [pair for across in "RL" for up in "AP" for pair in (across + up, up + across)]
    return [Axes(plane + along) for plane in planes for along in "SI"]
