import json
import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from lplb_ext import rebalance_experts
from lplb_ext.cli.main import main
from tests.judge.barrier import affine_scaling, build_lp, peak_of
from tests.judge.flow import best_integer_peak
from tests.judge.loads import CURRENT, HISTORY, Case
from tests.processes import run_python

MINE = [*range(12), 0, 3, 7, -1]


def test_info(capsys):
    main(["info"])
    printed = capsys.readouterr().out
    assert torch.__version__ in printed
    assert "24x56" in printed
    assert printed.count("the kernels load") == 1 + torch.cuda.device_count()


def test_a_failure_has_no_traceback():
    line = ["-m", "lplb_ext", "replay", "missing.pt", "--ranks=4", "--redundant=4"]
    done = run_python(*line)
    assert (done.returncode, done.stderr) == (1, "lplb: missing.pt: No such file or directory\n")


def test_place_writes_what_sglang_reads(lplb, counts):
    Path("real.json").write_text("old")
    Path("real.json").chmod(0o640)
    Path("out.json").symlink_to("real.json")
    lplb("place load.json --groups 4 --nodes 2 --output out.json")
    expected = rebalance_experts(torch.tensor(counts), 16, 4, 2, 4)[0].tolist()
    assert json.loads(Path("real.json").read_text()) == {"physical_to_logical_map": expected}
    assert Path("real.json").stat().st_mode & 0o777 == 0o640


def test_a_failed_write_leaves_the_output(refusal, monkeypatch):
    def fill_the_disk(path, text):
        path.write_bytes(text[:9].encode())
        raise OSError("No space left on device")

    Path("out.json").write_text("old")
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    assert "No space" in refusal("place load.json --output out.json")
    assert Path("out.json").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == ["load.json", "out.json"]


@pytest.mark.parametrize("rows", [3, 4], ids=["without the dense layer", "with it"])
def test_replay_agrees_with_the_judge(lplb, counts, rows):
    placement = [*range(12), 0, 3, 7, 4]
    np.save("mine.npy", [placement] * rows)
    report = lplb("replay load.json --placement mine.npy --json")
    assert report["layers"] == [1, 2, 3]
    ours = rebalance_experts(torch.tensor(counts), 16, None, 1, 4)[0].numpy()
    for index, layer in enumerate(report["layers"]):
        case = Case(np.array(placement), 4, counts[layer])
        peaks = {
            "even": peak_of(case),
            "barrier": peak_of(case, affine_scaling(*build_lp(case))[0]),
            "exact": best_integer_peak(case),
            "placed_exact": best_integer_peak(case._replace(phy2log=ours[layer])),
        }
        for method, peak in peaks.items():
            found = report["imbalance"][method]["by_layer"][index]
            rounding = 2 if method in ("even", "barrier") else 1e-3  # the judge splits picks
            assert found == pytest.approx(case.imbalance(peak), abs=case.imbalance(rounding))


def test_each_step_and_each_run_of_tokens_is_a_batch(lplb):
    np.save("mine.npy", MINE)
    np.save("steps.npy", [[np.eye(12)[1] * 8], [np.eye(12)[0] * 8]] * 40)
    np.savez("ids.npz", topk_ids=np.repeat([1, 0, 11], [8, 8, 7])[:, None])
    for line in "steps.npy", "ids.npz --tokens 2":
        exact = lplb(f"replay {line} --placement mine.npy --json")["imbalance"]["exact"]
        assert (exact["mean"], exact["worst"]) == (3, 4)


def test_small_batches_are_less_even(lplb):
    few, many = (lplb(f"replay load.json --tokens {n} --json")["imbalance"] for n in (1, 100_000))
    assert few["even"]["mean"] > many["even"]["mean"]


def test_it_says_when_a_placement_has_seen_the_load(lplb, counts):
    np.save("other.npy", counts[1:, ::-1])
    lplb("place load.json --output seen.json")
    lplb("place other.npy --output unseen.json")
    for options in "", "--history load.json", "--history other.npy --placement seen.json":
        assert "the very load" in lplb(f"replay load.json {options}")
    for options in "", "--placement unseen.json":
        assert "the very load" not in lplb(f"replay load.json --history other.npy {options}")


def test_no_load(lplb):
    np.save("zero.npy", np.zeros((2, 12)))
    assert "holds no load" in lplb("replay zero.npy")
    assert lplb("replay zero.npy --json")["layers"] == []
    assert "holds no load" in lplb("place zero.npy --output out.json")


def test_an_lp_past_the_limits_leaves_the_other_figures(lplb):
    np.save("wide.npy", np.arange(1, 513))
    report = lplb("replay wide.npy --ranks 512 --redundant 512 --plot out.png --json")["imbalance"]
    assert report["barrier"]["mean"] is None
    assert 1 <= report["exact"]["mean"] <= report["even"]["mean"]


def test_the_plot_keeps_a_file_name_as_text(lplb):
    Path("load.json").rename(r"$\bad$.json")
    lplb(r"replay $\bad$.json --plot out.png")
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", [b"caf\xe9.json", b"a\x01b.json"])
def test_a_file_name_that_cannot_be_printed(lplb, name):
    path = Path("load.json").rename(os.fsdecode(name))
    assert "\N{REPLACEMENT CHARACTER}" in lplb("replay --plot out.svg", path)
    assert ElementTree.parse("out.svg").getroot().tag.endswith("svg")


def test_real_loads(lplb, data):
    current, history = (data / "moe" / f"dsv3_{name}.json" for name in (CURRENT, HISTORY))
    report = lplb(
        "replay --ranks 32 --redundant 32 --tokens 512 --json", current, "--history", history
    )
    expected = {"in_order": 2.635, "even": 1.249, "barrier": 1.161, "exact": 1.155}
    means = {name: report["imbalance"][name]["mean"] for name in expected}
    assert means == pytest.approx(expected, abs=0.005)
    assert report["imbalance"]["placed_exact"]["mean"] < 1.07


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("replay load.json --redundant 1", "--redundant 4 would fit"),
        ("replay load.json --redundant -4", "cannot be negative"),
        ("replay load.json --ranks 0", "ranks is 0"),
        ("replay load.json --groups 5", "among 5 groups"),
        ("replay load.json --tokens 0", "--tokens"),
        ("replay load.json --plot out.txt", "needs to end in one of .png"),
        ("replay load.json --placement load.json", "has no key physical_to_logical_map"),
        ("replay load.json --placement mine.npy", "has 1 layers, but the load has 4"),
        ("replay load.json --placement mine.npy --redundant 8", "(layers, 20)"),
        ("replay load.json --placement gap.npy", "in layer 1, expert 1 has no slot"),
        ("replay load.json --history gap.npy", "has 16 experts, but needs 12"),
        ("place load.json --output load.json", "is also an input"),
        ("place load.json --output no/out.json", "there is no folder no"),
        ("place load.json --output out.txt", "needs to end in .json"),
    ],
)
def test_bad_arguments(refusal, line, cause):
    np.save("mine.npy", MINE)
    np.save("gap.npy", np.zeros((4, 16), int))
    assert cause in refusal(line)
