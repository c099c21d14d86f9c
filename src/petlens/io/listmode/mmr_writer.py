"""Writes events as an ordinary mMR header and data file."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from petlens.core.scan import Events
from petlens.io.listmode import petlink
from petlens.io.listmode.mmr_header import LAYOUT


def write_mmr(path: Path, batches: Iterable[tuple[Events, Events]], half_life_s: float) -> None:
    """Write `path` and `path.hdr` from (prompts, delayeds) that share consecutive blocks of 1 ms.

    The patient is HFS.
    """
    words = duration_ms = 0
    with path.open("wb") as file:
        for prompts, delayeds in batches:
            tags = petlink.TIME_TAG + (prompts.times_s * 1000).astype(np.int64)
            values, blocks = [tags], [np.arange(len(tags))]
            for events, mark in ((prompts, petlink.PROMPT), (delayeds, 0)):
                addresses = petlink.encode(events.first, events.second)
                values.append(addresses[addresses >= 0] + mark)
                blocks.append(np.repeat(blocks[0], events.counts)[addresses >= 0])
            order = np.argsort(np.concatenate(blocks), kind="stable")
            file.write(np.concatenate(values)[order].astype("<u4").tobytes())
            words += len(order)
            duration_ms += len(tags)
    keys = {
        "!INTERFILE": "",
        "!originating system": 2008,
        "%SMS-MI header name space": "PETLINK bin address",
        "%comment": "simulated by petlens",
        "!data offset in bytes": 0,
        "name of data file": path.name,
        "!type of data": "PET",
        "PET data type": "Emission",
        "data format": "CoincidenceList",
        "isotope name": "F-18",
        "isotope gamma halflife (sec)": half_life_s,
        "%patient orientation": "HFS",
        "image duration (sec)": duration_ms / 1000,
        "%total listmode word counts": words,
        **{f"%{key} (bits)" if key.startswith("LM") else f"%{key}": value for key, value in LAYOUT.items()},
        "%number of segments": 2 * petlink.MAX_RING_DIFFERENCE + 1,
    }
    text = "".join(f"{key}:={value}\n" for key, value in keys.items())
    path.with_name(path.name + ".hdr").write_text(text, encoding="utf-8")
