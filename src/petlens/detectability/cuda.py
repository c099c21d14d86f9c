"""The Fisher matrix's sums of products on a CUDA GPU: a thread for each pair of footprints."""

from typing import Any

import numpy as np
from numba import cuda

from petlens.core.compute import Array
from petlens.operators.cuda import get, launch, put


@cuda.jit
def products_kernel(values: Any, boxes: Any, weight: Any, regions: int, fisher: Any) -> None:
    n = cuda.grid(1)
    i, j = n // len(boxes), n % len(boxes)
    if i >= len(boxes) or j < i or (i >= regions and j != i):
        return
    a, b, total = boxes[i], boxes[j], np.float32(0)
    for t in range(max(a[1], b[1]), min(a[1] + a[4], b[1] + b[4])):
        for u in range(max(a[2], b[2]), min(a[2] + a[5], b[2] + b[5])):
            one, other = (
                a[0] + ((t - a[1]) * a[5] + u - a[2]) * a[6] - a[3],
                b[0] + ((t - b[1]) * b[5] + u - b[2]) * b[6] - b[3],
            )
            for v in range(max(a[3], b[3]), min(a[3] + a[6], b[3] + b[6])):
                total += weight[t, u, v] * values[one + v] * values[other + v]
    fisher[i, j] += total


def add_products(values: Array, boxes: Array, weight: Array, regions: int, fisher: Array) -> None:
    launch(products_kernel, len(boxes) ** 2, put(values), put(boxes), put(weight), regions, sums := put(fisher))
    fisher[...] = get(sums)
