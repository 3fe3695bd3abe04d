"""What docs/sglang.md says, against SGLang itself."""

import re

import pytest

from tests.processes import ROOT, output_of
from tests.sglang_plugin.server import srt

PAGE = (ROOT / "docs" / "sglang.md").read_text()


def test_the_launch_command(monkeypatch):
    pytest.importorskip("sglang")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # SGLang imports its kernels if it sees a GPU
    command = re.search(r"launch_server (.*?)```", PAGE, re.DOTALL)[1].replace("\\", "")
    command += " --cuda-graph-backend-prefill breakable"  # the default where SGLang sees a GPU
    larger_chunks = re.search(r"`(--chunked-prefill-size .*?)`", PAGE)[1]
    changes = (
        "",
        larger_chunks,
        "--chunked-prefill-size -1",
        "--use-ray",
        "--elastic-ep-backend mooncake --eplb-algorithm auto",
        "--moe-a2a-backend none",
    )
    commands = (f"{command} {change}" for change in changes)
    *decisions, refusal = output_of("-m", "tests.sglang_plugin.launch", *commands).splitlines()
    assert decisions == [
        "(True, True, False)",
        "(True, True, True)",
        "(True, True, True)",
        "(True, False, False)",
        "(False, True, False)",
    ]
    assert "a2a backend" in refusal


def test_the_architectures():
    pytest.importorskip("sglang")
    named = set(re.findall(r"`(\w+ForCausalLM\w*)`", PAGE))
    assert named == srt("eplb.lplb_solver")._LPLB_SUPPORTED_MODEL_ARCHS
