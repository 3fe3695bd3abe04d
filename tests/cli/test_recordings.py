"""Ids, tables and dumps as servers and spreadsheets write them."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cli.test_files import write


def routed(tokens, layers, k=4):
    """(tokens, layers, k) of 12 experts. Each layer has its own favourites."""
    rng = np.random.default_rng(0)
    scores = rng.gumbel(size=(tokens, layers, 12)) + rng.normal(size=(layers, 12))
    return np.argsort(-scores)[..., :k]


def counted(ids):
    return [np.bincount(layer.ravel(), minlength=12).tolist() for layer in ids.swapaxes(0, 1)]


def as_lines(values):
    return "\r\n\n".join(map(json.dumps, values)).encode("utf-8-sig")


@pytest.fixture
def figures(lplb):
    def run(line):
        report = lplb(f"replay {line} --json")
        return report["layers"], report["imbalance"]

    return run


IDS = {
    "keyed.npz": lambda ids: {"topk_ids": ids},
    "by_layer.npz": lambda ids: {"topk_ids": ids.swapaxes(0, 1).astype(np.uint8)},
    "floats.pt": lambda ids: {"topk_ids": torch.tensor(ids, dtype=torch.bfloat16)},
    "server.json": lambda ids: {"routed_experts": ids.tolist()},
    "bare.npy --layout tokens,layers,k": lambda ids: ids,
    "bare.npy --layout layers,tokens,k": lambda ids: ids.swapaxes(0, 1),
    "padded.npy": lambda ids: np.concatenate([ids, -np.ones_like(ids)]),
    "unwritten.npz": lambda ids: {"topk_ids": np.concatenate([ids, 0 * ids])},
    "tokens.jsonl": lambda ids: as_lines({"topk_ids": token} for token in ids.tolist()),
    "requests.jsonl": lambda ids: as_lines(
        {"topk_ids": part.tolist()} for part in np.split(ids, [2, 90, 150])
    ),
    "layers.jsonl": lambda ids: as_lines(
        {"Layer": n, "topk_ids": row} for token in ids.tolist() for n, row in enumerate(token)
    ),
}


@pytest.mark.parametrize("line", IDS)
def test_ids_give_the_report_of_their_counts(figures, line):
    ids = routed(200, 3)
    write(line.split()[0], IDS[line](ids))
    write("counts.json", counted(ids))
    assert figures(line) == figures("counts.json")


@pytest.mark.parametrize(
    ("name", "content", "layouts"),
    [
        ("a.npy", routed(200, 3), "counts or --layout tokens,layers,k"),
        ("a.npy", routed(200, 1)[:, 0], "counts or --layout tokens,k"),
        ("a.npy", routed(200, 3, k=1), "counts or --layout tokens,layers,k"),
        ("a.npz", {"topk_ids": routed(40, 6)}, "layers,tokens,k or --layout tokens,layers,k"),
    ],
)
def test_two_layouts_that_fit_are_named(refusal, name, content, layouts):
    write(name, content)
    assert refusal(f"replay {name}").endswith(f"give --layout {layouts}")


def test_a_few_tokens_of_fewer_layers_keep_their_stated_format(lplb):
    write("few.npz", {"topk_ids": routed(40, 6).swapaxes(0, 1)})
    assert "read as 6 layers of 40 tokens" in lplb("replay few.npz")
    assert "read as" not in lplb("replay few.npz --layout layers,tokens,k")


def test_the_layout_is_the_files_and_only_a_tie_break_for_its_history(lplb, refusal):
    write("ids.npy", routed(200, 3))
    write("counts.npy", counted(routed(200, 3)))
    for history in "ids.npy", "counts.npy":
        assert "the very load" in lplb(
            f"replay ids.npy --layout tokens,layers,k --history {history}"
        )
    assert "cannot have --layout tokens,k" in refusal("replay load.json --layout tokens,k")


@pytest.mark.parametrize("k", [1, 4])
def test_dense_layers_of_zeros_have_no_load(figures, k):
    ids = routed(200, 4, k)
    ids[:, :2] = 0
    write("ids.npz", {"topk_ids": ids})
    assert figures("ids.npz --tokens 8 --experts 12")[0] == [2, 3]


def table(counts, row="{},{},{}", header="layer_id,expert_id,count"):
    rows = (row.format(*where, count) for where, count in np.ndenumerate(counts) if count)
    return "\n".join([header, *rows]).encode()


def records(counts):
    return [{"layer": n, "expert": e, "count": int(c)} for (n, e), c in np.ndenumerate(counts)]


COUNTS = {
    "plain.csv": table,
    "SHEET.CSV": lambda c: table(c, "{};{};{}.0;\r\n;;;", "\ufeffMy run\n\nLayer;Expert ID;Count;"),
    "tabs.tsv": lambda c: table(c, "{2}\tx\t{1}\t {0}", "tokens\tnote\texpert\tlayer"),
    "ranks.csv": lambda c: table(c // 2) + b"\n" + table(c - c // 2),
    "records.json": records,
    "records.jsonl": lambda c: as_lines(records(c)),
    "layers.jsonl": lambda c: as_lines(c.tolist()),
    "named.jsonl": lambda c: as_lines(
        {"layer": n, "logical_count": c[n].tolist()} for n in (3, 1, 2)
    ),
    "steps.jsonl": lambda c: as_lines({"logical_count": s.tolist()} for s in (0 * c, c)),
}


@pytest.mark.parametrize("name", COUNTS)
def test_tables_and_lines_give_the_report_of_json(lplb, counts, name):
    write(name, COUNTS[name](counts))
    assert lplb(f"replay {name} --json") == lplb("replay load.json --json")


def test_each_pass_of_a_dump_and_each_step_of_a_table_is_a_batch(figures):
    phy2log = torch.tensor([[*range(12), 0, 0, 5, 7], [3, 3, 3, 3, *range(12)]])
    by_slot = torch.randint(50, (3, 2, 2, 16), generator=torch.Generator().manual_seed(0))
    steps = by_slot.sum(1)[:, :, None] @ torch.eye(12, dtype=torch.int64)[phy2log]
    passes = [
        {"forward_pass_id": number, "rank": 0, "global_physical_count": half}
        for number, halves in enumerate(by_slot)
        for half in halves
    ]
    write("dump.pt", {"records": passes, "last_physical_to_logical_map": phy2log})
    write("steps.npy", steps[:, :, 0].numpy())
    write("steps.csv", table(steps[:, :, 0].numpy(), "{},{},{},{}", "step,layer,expert,count"))
    assert figures("dump.pt") == figures("steps.csv") == figures("steps.npy")


def dump(*counts):
    passes = [{"global_physical_count": count} for count in counts]
    return {"records": passes, "last_physical_to_logical_map": [[0, 1]]}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"1,2", "needs a header with the columns layer, expert and count"),
        ("a.csv", "layer,expert,count\n0,0,1".encode("utf-16"), "in UTF-8"),
        ("a.csv", b"layer,expert,count\n", "has no row"),
        ("a.csv", b"layer,expert,count,load\n0,0,1,2", "both count and load"),
        ("a.csv", b"layer;expert;count\n0;0;1.234", "line 2: the count 1.234 may have a thousands"),
        ("a.csv", b"layer,expert,count\n0,0,1,234", "line 2: has 4 cells"),
        ("a.csv", b"layer,expert,count\n\n0,0,-1", "line 3: the count is '-1'"),
        ("a.csv", b"count,layer,expert\n#N/A,0,0\n5,0,1", "line 2: starts with '#N/A'"),
        ("a.csv", b"rank,layer,expert,count\n#1,0,0,5", "line 2: starts with '#1'"),
        ("a.csv", b"layer,expert,count\n# 0,0,5\n#no row", "has no row"),
        ("a.csv", b"layer,expert,count\nTotal,,5", "the layer is 'Total'"),
        ("a.csv", b"layer,expert,count\n0,2048,5", "from 0 to 2047"),
        ("a.jsonl", b"[1, 2]\n[1,", "line 2 is cut off"),
        ("a.jsonl", b"[1, 2]\n[1]", "do not fit together"),
        ("a.jsonl", b'{"topk_ids": [1]}\n[1]', "line 2: has other keys"),
        ("a.jsonl", b"\n", "is empty"),
        ("a.json", b"[1, 2]\n[1, 2]", "need to end in .jsonl"),
        ("a.json", dump(), "at least one forward pass"),
        ("a.json", dump([[1, 2]], [[1]]), "record 1: global_physical_count has shape (1, 1)"),
        ("a.json", dump([[1, -2]]), "global_physical_count[0, 1] is negative"),
        ("a.json", {"records": [{}]}, "has no key last_physical_to_logical_map"),
        ("a.npz", {"topk_ids": np.ones((1025, 1026, 1), np.int8)}, "number of layers is 1025"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(refusal, name, content, cause):
    write(name, content)
    assert cause in refusal(f"replay {name}")


@pytest.mark.parametrize("name", ["ids.npz --tokens 1", "steps.csv"])
def test_many_small_batches_are_not_held_at_once(lplb, name):
    batches, experts = 3000, 2048
    write("ids.npz", {"topk_ids": np.ones((4 * batches, 1), np.int8)})
    write("steps.csv", table(np.ones((batches, 1)), "{},{},1,{}", "step,layer,expert,count"))
    tracemalloc.start()
    lplb(f"replay {name} --experts {experts} --redundant 0")
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most < batches * experts * 8 / 4


def test_a_link_that_loops(refusal):
    for name in "loop.json", "loop.png":
        Path(name).symlink_to(name)
    for line in (
        "replay loop.json",
        "place load.json --output loop.json",
        "replay load.json --plot loop.png",
    ):
        assert "levels of symbolic links" in refusal(line)
