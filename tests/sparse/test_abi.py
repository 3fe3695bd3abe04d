"""The module that loads cuDSS is built without NVIDIA's header."""

import subprocess
from importlib.metadata import distributions

import pytest

from tests.processes import ROOT


def test_our_declarations_agree_with_the_header():
    package = next(iter(distributions(name="nvidia-cudss-cu13")), None)
    if package is None:
        pytest.skip("needs nvidia-cudss-cu13")
    folders = [f"-I{package.locate_file('nvidia/cu13/include')}", f"-I{ROOT / 'csrc'}"]
    source = ROOT / "tests/sparse/check_abi.cpp"
    subprocess.run(["g++", "-std=c++20", "-fsyntax-only", *folders, source], check=True)
