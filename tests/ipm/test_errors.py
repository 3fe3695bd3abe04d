"""An error names the argument, what it got and what it needs."""

import re

import pytest
import torch

import lplb_ext


def raises(message):
    return pytest.raises(RuntimeError, match=re.escape(message))


def call(device, A=(3, 5), b=(3,), c=(5,), result=None, **options):
    """A tuple stands for float32 zeros of that shape."""
    A, b, c, result = (
        torch.zeros((), device=device).expand(v) if isinstance(v, tuple) else v
        for v in (A, b, c, result)
    )
    return lplb_ext.solve_ipm(A, b, c, result=result, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"A": (5,)}, "solve_ipm: A has shape (5,), but needs (..., NC, NV)"),
        ({"b": (4,)}, "b has shape (4,), but needs (..., 3): one value for each row of A"),
        ({"b": ()}, "b has shape (), but needs (..., 3)"),
        ({"c": (5, 1)}, "c has shape (5, 1), but needs (..., 5): one value for each column of A"),
        (
            {"A": (2, 3, 5), "c": (4, 5)},
            "c has batch shape (4,), but needs one that broadcasts with (2,)",
        ),
        ({"A": (513, 5)}, "NC, the number of rows of A, is 513, but needs to be from 1 to 512"),
        ({"A": (0, 5)}, "NC, the number of rows of A, is 0, but needs to be from 1 to 512"),
        ({"A": (3, 2049)}, "columns of A, is 2049, but needs to be from 1 to 2048"),
        ({"b": (2**31, 3)}, "the batch has shape (2147483648,), but the limit is 2147483647"),
        ({"num_iters": 1001}, "num_iters is 1001, but needs to be from 0 to 1000"),
        ({"num_iters": -1}, "num_iters is -1, but needs to be from 0 to 1000"),
        ({"result": (1, 5)}, "result has shape (1, 5), but needs (5,)"),
    ],
)
def test_shapes_and_limits(device, arguments, message):
    with raises(message):
        call(device, **arguments)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int64", "complex64"])
def test_an_unsupported_dtype(device, dtype):
    needed = "float32 on cuda:0" if device == "cuda" else "float32 or float64 on cpu"
    with raises(f"A has dtype {dtype}, but needs {needed}"):
        call(device, A=torch.zeros(3, 5, dtype=getattr(torch, dtype), device=device))


def test_float64_on_the_gpu(cuda):
    with raises("A has dtype float64, but needs float32 on cuda:0"):
        call(cuda, A=torch.zeros(3, 5, dtype=torch.float64, device=cuda))


each_vector = pytest.mark.parametrize(("name", "size"), [("b", 3), ("c", 5), ("result", 5)])


@each_vector
def test_mixed_dtypes(device, name, size):
    with raises(f"{name} has dtype float64, but needs float32, like A"):
        call(device, **{name: torch.zeros(size, dtype=torch.float64, device=device)})


@each_vector
def test_mixed_devices(cuda, name, size):
    with raises(f"{name} is on cpu, but needs to be on cuda:0, like A"):
        call(cuda, **{name: torch.zeros(size)})


@each_vector
def test_one_meta_tensor(name, size):
    with raises(f"{name} is on meta, but needs to be on cpu, like A"):
        call("cpu", **{name: torch.zeros(size, device="meta")})


def test_a_result_that_requires_a_gradient():
    with raises("result requires a gradient"):
        call("cpu", result=torch.zeros(5, requires_grad=True))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_call_gives_the_same_error(device):
    A, b, c = (torch.zeros(shape, device=device) for shape in [(3, 5), (4,), (5,)])
    with raises("b has shape (4,), but needs (..., 3)"):
        torch.compile(lplb_ext.solve_ipm, fullgraph=True)(A, b, c)


def test_warmup_says_why_not(device, monkeypatch):
    with raises("is 1000000, but needs to be from 1 to 512"):
        lplb_ext.warmup(10**6, 10**6, device=device)
    with raises("nc is -1 and nv is 5"):
        lplb_ext.warmup(-1, 5, device=device)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with raises("sees no GPU"):
        lplb_ext.warmup(30, 48)
