import json

import numpy as np
import pytest

from lplb_ext.cli.main import main


@pytest.fixture
def counts():
    """A dense layer, then three of 12 experts."""
    counts = (np.random.default_rng(0).lognormal(size=(4, 12)) * 100).astype(np.int32)
    counts[0] = 0
    return counts


@pytest.fixture(autouse=True)
def load_json(tmp_path, monkeypatch, counts):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "load.json").write_text(json.dumps({"logical_count": counts.tolist()}))


@pytest.fixture
def lplb(capsys):
    """Four ranks and four spare slots, unless `line` says otherwise."""

    def run(line, *more):
        command, *rest = line.split()
        main([command, "--ranks=4", "--redundant=4", *rest, *map(str, more)])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in rest else printed

    return run


@pytest.fixture
def refusal(lplb):
    def run(line):
        with pytest.raises(SystemExit) as stop:
            lplb(line)
        assert "\n" not in stop.value.code
        return stop.value.code

    return run
