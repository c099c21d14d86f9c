import os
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
from numba.types import boolean, float32 as f, int64 as i
from petlens.detectability.cuda import products_kernel
from petlens.operators.cuda import carry_kernel, trace_kernel
f4 = f[:, :, :, ::1]
for kernel, signature in (
    (trace_kernel, (f[:, ::1], f[::1], i[::1], i, f[::1], f[::1])),
    (carry_kernel, (i[:, :, :, ::1], i[::1], f[:, :, ::1], f4, f[:, ::1], f[::1], boolean, f4, f4)),
    (products_kernel, (f[::1], i[:, ::1], f[:, :, ::1], i, f[:, ::1])),
):
    print(".entry" in cuda.compile_ptx(kernel.py_func, signature, device=False, abi="numba", cc=(8, 0))[0])
"""


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=False, env=os.environ | environment
    )


@needs_extra
def test_parity_under_the_simulator():
    done = python(Path(__file__).with_name("cuda_parity.py"), NUMBA_ENABLE_CUDASIM="1")
    assert done.stdout == "equal\n", done.stderr


@needs_extra
def test_kernels_compile_to_ptx():
    done = python("-c", COMPILE)
    assert done.stdout.split() == ["True"] * 3, done.stderr


def test_an_absent_gpu_is_a_clear_error():
    done = python("-m", "petlens", "info", "scan.l", "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "--device cuda" in done.stderr
