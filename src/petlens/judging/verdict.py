"""What a test of an input found, and the one place where that becomes a refusal."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from petlens.core.errors import InputError

INPUTS = {
    "poses": "Poses",
    "mumap": "Attenuation map",
    "labels": "Labels",
    "t1": "T1",
    "orientation": "Orientation",
    "norm": "Norm",
}
UNALIGNED_MM = 15.0  # a map or labels that are to be used where they are may lie this far from the events


class Contradiction(InputError):
    """An input that the events contradict. `input` is one of `INPUTS`."""

    input = ""

    @classmethod
    def of(cls, input: str, message: str) -> "Contradiction":
        error = cls(message)
        error.input = input
        return error


@dataclass(frozen=True)
class Verdict:
    """`account` says what was tested and done. `objection` names the likely cause, if the input failed.

    `strain` is the test's figure over its limit, so that an input fails above 1; None if the events could not tell.
    An input that was not `tested` in full is used, and the user is told.
    """

    input: str
    account: str
    strain: float | None = None
    objection: str | None = None
    tested: bool = True


@dataclass
class Judge:
    """Collects the verdicts on one scan's inputs, and refuses any that failed unless the user trusts it."""

    trusted: list[str] = field(default_factory=list)
    verdicts: dict[str, Verdict] = field(default_factory=dict)

    @classmethod
    def trusting(cls, inputs: str | Iterable[str]) -> "Judge":
        trusted = [name.lower() for name in ([inputs] if isinstance(inputs, str) else inputs)]
        if unknown := [name for name in trusted if name not in INPUTS]:
            raise InputError(f"`trust` takes {', '.join(INPUTS)}; not {unknown[0]!r}")
        return cls(sorted(set(trusted)))

    def accept(self, verdict: Verdict) -> None:
        if verdict.objection is not None and verdict.input not in self.trusted:
            raise Contradiction.of(
                verdict.input, f"{verdict.objection} (`trust=[{verdict.input!r}]` overrides this test)"
            )
        earlier = self.verdicts.get(verdict.input)
        self.verdicts[verdict.input] = earlier if earlier and earlier.objection and not verdict.objection else verdict

    @property
    def facts(self) -> dict[str, str]:
        return {INPUTS[name]: verdict.account for name, verdict in self.verdicts.items()}

    @property
    def strains(self) -> dict[str, float]:
        return {name: float(each.strain) for name, each in self.verdicts.items() if each.strain is not None}

    @property
    def notes(self) -> list[str]:
        """The tests that were overridden, and those that the events could not make."""
        notes = []
        for name, verdict in self.verdicts.items():
            if verdict.objection is not None:
                notes.append(f"Used on trust, against the events: {verdict.objection}.")
            elif not verdict.tested:
                notes.append(f"{INPUTS[name]}: {verdict.account}.")
        return notes
