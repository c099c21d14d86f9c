"""The synthetic head as the subject of a study, for the guides to practise on. All its numbers are made up."""

from dataclasses import replace

import numpy as np

from petlens.core.compute import Array
from petlens.core.head import Head
from petlens.core.volume import Volume
from petlens.simulation.emission import Kinetics

FOCUS, FOCUS_SHARE = ("left hippocampus", "left temporal cortex"), 0.75
T1_SIGNAL = {"*ventricle": 0.15, "*white matter": 1.0, "brain stem": 0.85}
T1_GREY, T1_SCALP, T1_BONE = 0.6, 0.8, 0.1
# Of a receptor ligand, by region: its delivery relative to the cerebellum's, and its binding potential.
BINDING = {"*cerebellum": (1.0, 0.0), "*putamen": (1.0, 2.5), "*caudate": (0.9, 2.0), "*thalamus": (1.0, 0.4)}
BINDING |= {"*white matter": (0.35, 0.1), "*ventricle": (0.03, 0.0), "vermis": (1.0, 0.0)}
OTHER_GREY, OUTSIDE = (0.95, 0.1), (0.2, 0.0)
# Per length of the scan, which stands for an hour: the cerebellum's washout, and the clearance from the plasma.
WASHOUT, CLEARANCE = 18.0, 3.0


def with_focus(head: Head) -> Head:
    """As between seizures, in epilepsy of the left temporal lobe."""
    focus = head.regions.paint(head.regions.choose(FOCUS)).data > 0
    return replace(
        head, activity=head.activity.holding(head.activity.data * np.where(focus, FOCUS_SHARE, 1).astype("f4"))
    )


def t1_of(head: Head) -> Volume:
    signal = np.full(len(head.regions), T1_GREY)
    for pattern, value in T1_SIGNAL.items():
        signal[head.regions.choose(pattern)] = value
    around = np.where(head.activity.data > 0.3, T1_SCALP, T1_BONE) * (head.mumap.data > 0)
    return head.mumap.holding(np.where(head.regions.labels.data > 0, head.regions.paint(signal).data, around))


def with_receptors(head: Head, duration_s: float) -> tuple[Head, Kinetics]:
    """One tissue compartment, fed by a plasma curve e^(−ct) from time 0. The head's activity is each region's peak.

    A region of delivery R and binding potential B washes out at k = R k₂ / (1 + B), and holds
    R (e^(−ct) − e^(−kt)) / (k − c).
    """
    delivery, binding = np.array([OUTSIDE, OTHER_GREY, *BINDING.values()]).T[..., None]
    washout = delivery * WASHOUT / (1 + binding)

    def curves(times_s: Array) -> Array:
        elapsed = times_s / duration_s
        return delivery * (np.exp(-CLEARANCE * elapsed) - np.exp(-washout * elapsed)) / (washout - CLEARANCE)

    by_region, peaks = np.ones(len(head.regions)), curves(np.linspace(0, duration_s, 1000)).max(1)
    for kind, pattern in enumerate(BINDING, 2):
        by_region[head.regions.choose(pattern)] = kind
    kinds = head.regions.paint(by_region).data.astype(int)
    activity = head.activity.holding((peaks[kinds] / peaks.max() * (head.activity.data > 0)).astype(np.float32))
    return replace(head, activity=activity), Kinetics(kinds, lambda times_s: curves(times_s) / peaks[:, None])
