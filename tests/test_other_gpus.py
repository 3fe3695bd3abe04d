"""What users of a smaller GPU or an older driver get."""

import itertools
import subprocess

import numpy as np
import pytest
import torch

from tests.balance.checks import assert_routes_exactly, balancer_for, random_case
from tests.dense.test_solves import check as check_dense
from tests.ipm.problems import assert_matches_float64, balancing_problem, dense_problem
from tests.judge.barrier import rotated
from tests.judge.programs import solvable
from tests.lp.test_solve import TOLERANCE, assert_proven, solve
from tests.processes import output_of


def check_with_99_kib():
    # The last one's ranks do not fit, so it takes the dense path.
    for shape in (65, 104), (96, 168), (128, 200), (173, 207), (200, 320):
        lp = balancing_problem(*shape)
        assert_matches_float64(lp, "cuda", tolerance=1e-4)
        assert_matches_float64(rotated(lp, seed=0), "cuda")
    assert_matches_float64(dense_problem(512, 2048), "cuda")
    for shape, dtype in itertools.product(
        [(32, 256), (70, 200), (130, 400), (512, 2048)], TOLERANCE
    ):
        lp = solvable(*shape)
        assert_proven(lp, solution := solve(lp, "cuda", dtype))
        assert solution.status == 0
    for n in 154, 237:
        check_dense("cuda", "spd", np.float32, n, k=3)
    check_dense("cuda", "lower", np.float64, n=512, k=1)
    assert_routes_exactly(random_case(128, 8, 512, 50_000, seed=0), "cuda")

    largest = random_case(512, 8, 2048, 1000, seed=0)
    with pytest.raises(RuntimeError, match="need more than the 99 KiB of shared memory"):
        balancer_for(largest, "cuda").plan(torch.tensor(largest.counts, device="cuda"))


@pytest.mark.usefixtures("cuda")
def test_the_shared_memory_of_a_desktop_gpu(monkeypatch):
    monkeypatch.setenv("LPLB_SHARED_KIB", "99")  # a process reads it once
    output_of("-c", f"from {__name__} import *; check_with_99_kib()")


def test_info_names_a_driver_that_is_too_old(tmp_path, monkeypatch):
    driver = 'extern "C" int cuDriverGetVersion(int* version) { *version = 12080; return 0; }'
    compiler = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=driver, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    message = (
        "the NVIDIA driver is for CUDA 12.8, but the kernels need CUDA 13, which is driver 580"
    )
    assert message in output_of("-m", "lplb_ext", "info")
