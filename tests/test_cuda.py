import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

needs_extra = pytest.mark.skipif(
    find_spec("numba_cuda") is None and not os.environ.get("CI"), reason="needs the cuda extra"
)
COMPILE = """
from numba import cuda
from numba.types import Tuple, UniTuple, boolean, float32 as f, float64 as d, int64 as i
from petlens.detectability.cuda import products_kernel
from petlens.operators import cuda_kernels as k
f1, f2, f3, f4, f5 = f[::1], f[:, ::1], f[:, :, ::1], f[:, :, :, ::1], f[:, :, :, :, ::1]
fan, background = Tuple([i[::1], d[::1], d[::1], d[::1], d, d, d]), Tuple([f4, f4, f4, d])
for kernel, signature in {
    k.event_ratios: (f2, f1, f1, UniTuple(i, 3), f1),
    k.cell_ratios: (f5, background, fan, boolean[:, ::1], f3, f3),
    k.carry: (Tuple([i[:, :, :, :, ::1], f4, f5, f2, f1, i[::1]]), boolean, f5, f4),
    k.clear: (f1,),
    k.add: (f1, f, f1),
    k.collect: (f1, f1),
    k.even_out: (f1, f1, f1, f, f),
    k.update: (f1, f1, f1, f, f, f),
    k.blur: (f3, f1, i, f3),
    products_kernel: (f1, i[:, ::1], f3, i, f2),
}.items():
    print(".entry" in cuda.compile_ptx(kernel.py_func, signature, device=False, abi="numba", cc=(8, 0))[0])
"""


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=False, env=os.environ | environment
    )


@needs_extra
@pytest.mark.long
def test_under_the_simulator_images_agree_and_an_iteration_moves_no_data():
    done = python(Path(__file__).with_name("cuda_parity.py"), NUMBA_ENABLE_CUDASIM="1")
    assert re.fullmatch(r"([1-9]\d+ bytes in a stage, and 0 more for a further pass\n){2}equal\n", done.stdout), done


@needs_extra
def test_kernels_compile_to_ptx():
    done = python("-c", COMPILE)
    assert done.stdout.split() == ["True"] * 10, done.stderr


def test_an_absent_gpu_is_a_clear_error():
    done = python("-m", "petlens", "info", "scan.l", "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "--device cuda" in done.stderr
