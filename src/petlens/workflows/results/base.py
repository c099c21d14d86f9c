"""What every command returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

from petlens.core.errors import InputError
from petlens.io.outputs.archive import digest
from petlens.io.outputs.folder import Saved, Sources, Stage, Writer, save_stages
from petlens.io.outputs.ownership import sha256
from petlens.io.text import PathLike
from petlens.report.content import Section

STAMP_DIGITS = 10


@dataclass(eq=False, kw_only=True)
class Result(ABC):
    """Results are held in memory until `save` writes them, with report.html and petlens.json."""

    command: ClassVar[str]
    title: ClassVar[str]
    remarks: list[str] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    sources: Sources = field(default_factory=dict)
    saved: Saved | None = None

    @abstractmethod
    def _stages(self) -> list[Stage]: ...

    @abstractmethod
    def _describe(self) -> list[Section]: ...

    @cached_property
    def _sections(self) -> list[Section]:
        return self._describe()

    @property
    def verdicts(self) -> list[str]:
        """The plain-language conclusions at the top of the report."""
        if self.saved:
            return self.saved.verdicts
        return [section.verdict for section in self._sections if section.verdict]

    @property
    def notes(self) -> list[str]:
        """Assumptions made, and anything that was missing."""
        if self.saved:
            return self.saved.notes
        return list(dict.fromkeys(note for section in self._sections for note in section.notes))

    def save(self, directory: PathLike, title: str | None = None) -> Path:
        """Write everything into a folder, replacing what an earlier run of the same kind left there.

        Args:
            directory: the folder.
            title: a heading for the report, which is the only place that it is written. Leave the patient's name out.
        """
        if self.saved and title is not None:
            raise InputError("a loaded result keeps the report that it has, so it takes no `title`")
        if self.saved:
            return self.saved.copy_to(directory, self.command)
        stages = self._stages()
        return save_stages(directory, self.command, [*stages, self._report(stages, title)])

    def _report(self, stages: list[Stage], title: str | None) -> Stage:
        from petlens.report.drawing import drawn
        from petlens.report.page import render
        from petlens.report.settings import in_effect

        settings = {key: value for stage in stages for key, value in stage.settings.items()}
        inputs = {role: [sha256(path) for path in paths] for stage in stages for role, paths in stage.inputs.items()}
        stamp = {"scan": scan[0]} if (scan := inputs.get("scan")) else {}
        stamp["run"] = digest([inputs, settings, self.verdicts])
        stamp = {name: checksum[:STAMP_DIGITS] for name, checksum in stamp.items()}
        page = render(self.title, self._sections, in_effect(settings, inputs), title, stamp)
        files: dict[str, Writer] = {
            "report.html": partial(Path.write_text, data=page, encoding="utf-8", errors="replace")
        }
        for section in self._sections:
            for figure in (*section.figures, *map(drawn, section.charts)):
                files[f"figures/{figure.name}.png"] = partial(Path.write_bytes, data=figure.png)
        return Stage("report", {}, {}, files, {"verdicts": self.verdicts, "notes": self.notes})
