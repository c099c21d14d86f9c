"""The head and the protocol of a scan that has not been made, from what a user has of them."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.errors import InputError
from petlens.core.freesurfer import is_freesurfer
from petlens.core.head import Head
from petlens.core.regions import Regions
from petlens.core.tissues import CORTEX, OUTSIDE, WHITE, tissues_of
from petlens.core.volume import Volume
from petlens.detectability.head import check_overlap, painted_activity, water_around, with_surroundings
from petlens.detectability.protocol import Protocol
from petlens.detectability.tracers import TRACERS, Tracer
from petlens.io.tables.region_tables import read_uptake
from petlens.io.text import PathLike
from petlens.judging.labels import covers_part_of_brain
from petlens.workflows.arguments.inputs import ImageLike, Inputs

UptakeLike = PathLike | Mapping[int, float]
USUAL_WEIGHT_KG = 70.0
SETTLED_S = 600.0  # sooner after the injection, a scan sees blood flow, whatever the tracer
WATER_NOTE = (
    "There is no attenuation map, so the head is modelled as water around the labels and the activity, with no skull."
)
EVEN_NOTE = "Activity is even within each region, and there is none outside the labels."


def _activity(
    inputs: Inputs, regions: Regions, activity: ImageLike | None, uptake: UptakeLike | None, tracer: Tracer | None
) -> tuple[Regions, Volume]:
    """The regions, with any names from the uptake table, and their activity."""
    if activity is not None and uptake is not None:
        raise InputError("give `activity` or `uptake`, not both")
    if activity is not None:
        return regions, inputs.activity("activity", activity)
    if isinstance(uptake, Mapping):
        values, inputs.sources["uptake"] = dict(uptake), []
    elif uptake is not None:
        (values, names), inputs.sources["uptake"] = read_uptake(uptake), [Path(uptake)]
        regions = inputs.checked(Regions(regions.labels, {**names, **regions.known_names}))
    elif tracer is not None:
        values, tissues = tracer.uptake(regions), tissues_of(regions)
        if covers_part_of_brain(regions) or WHITE not in tissues:
            raise InputError(
                "the uptakes of `tracer` need labels of the whole brain, with its white matter: give `activity`"
            )
        inputs.notes.append(
            f"Uptakes are the tracer's nominal ones: even within each region, and {tracer.ratio(OUTSIDE):g} of the "
            f"cortex's outside the labels. {tissues.count(CORTEX)} regions are taken for cortex; see the tissues in "
            "regions.tsv."
        )
        return regions, painted_activity(regions, values)
    elif is_freesurfer(regions.indices.tolist()):
        values = TRACERS["fdg"].uptake(regions)
        inputs.notes.append("No uptake was given, so typical FDG values for FreeSurfer's regions are used.")
    else:
        raise InputError(
            "give `activity`, `uptake` or `tracer`: the FDG default is only for whole FreeSurfer segmentations"
        )
    inputs.notes.append(EVEN_NOTE)
    return regions, painted_activity(regions, values)


def planned_head(
    inputs: Inputs,
    regions: Regions,
    activity: ImageLike | None,
    uptake: UptakeLike | None,
    tracer: Tracer | None,
    mumap: ImageLike | None,
) -> Head:
    (regions, volume), matter = _activity(inputs, regions, activity, uptake, tracer), inputs.attenuation("mumap", mumap)
    check_overlap(regions, volume, matter)
    if matter is None:
        matter = water_around(regions, volume)
        inputs.notes.append(WATER_NOTE)
    head = Head(regions, volume, matter)
    if tracer is None or activity is not None or uptake is not None:
        return head
    return with_surroundings(head, np.array(list(tracer.uptake(regions).values())), tracer.ratio(OUTSIDE))


def planned_protocol(
    inputs: Inputs, regions: Regions, tracer: Tracer | None, events: float | None, **given: Any
) -> Protocol | None:
    """`given` are the fields of a `Protocol`, or None. The tracer fills in the rest. With `events` there is none."""
    given = {name: value for name, value in given.items() if value is not None}
    if events is not None:
        if given:
            raise InputError(f"`events` takes the place of a protocol, so it cannot go with `{next(iter(given))}`")
        return None
    if tracer is None and not given:
        raise InputError("give `events`, or a protocol: `tracer` has a usual one")
    usual: dict[str, Any] = {"weight_kg": USUAL_WEIGHT_KG} | ({} if tracer is None else vars(tracer))
    if tracer is not None and "suv" not in given:
        ratios = list(tracer.uptake(regions).values())
        usual["suv"] = tracer.cortex_suv * float(np.average(ratios, weights=regions.volumes_ml))
    values = {field.name: (usual | given).get(field.name) for field in fields(Protocol)}
    if missing := [f"`{name}`" for name, value in values.items() if value is None]:
        raise InputError(f"the protocol lacks {', '.join(missing)}; or give `tracer`, which has usual ones")
    protocol = Protocol(**values)  # type: ignore[arg-type]
    if "suv" not in given:
        if (protocol.start_s or protocol.duration_s) < SETTLED_S:  # only a long scan may start with the injection
            raise InputError(
                f"at {protocol.start_s:g} s after the injection, the tracer does not yet have its usual uptake: "
                "`start_s` and `duration_s` are in seconds. For so early a scan, give `suv`"
            )
        inputs.notes.append(
            f"The labels' mean SUV is taken as {protocol.suv:.2g} throughout, which is nominal for this tracer in its "
            "usual window. Counts go in proportion to it: give your own as `suv`."
        )
    inputs.notes.append("Dead time is not modelled, so counts at high doses are overstated.")
    return protocol
