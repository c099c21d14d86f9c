"""What every command returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

from petlens.io.outputs.folder import Saved, Sources, Stage, Writer, save_stages
from petlens.io.text import PathLike
from petlens.report.content import Section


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

    def save(self, directory: PathLike) -> Path:
        """Write everything into a folder, replacing what an earlier run of the same kind left there."""
        if self.saved:
            return self.saved.copy_to(directory, self.command)
        stages = self._stages()
        return save_stages(directory, self.command, [*stages, *self._report(stages)])

    def _report(self, stages: list[Stage]) -> list[Stage]:
        from petlens.report.page import render

        page = render(
            self.title, self._sections, {key: value for stage in stages for key, value in stage.settings.items()}
        )
        files: dict[str, Writer] = {
            "report.html": partial(Path.write_text, data=page, encoding="utf-8", errors="replace")
        }
        for figure in (figure for section in self._sections for figure in section.figures):
            files[f"figures/{figure.name}.png"] = partial(Path.write_bytes, data=figure.png)
        return [Stage("report", {}, {}, files, {"verdicts": self.verdicts, "notes": self.notes})]
