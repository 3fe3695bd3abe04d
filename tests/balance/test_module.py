"""Balancer as a torch module, in graphs, and when it is misused."""

import copy
import io
import re

import pytest
import torch

from lplb_ext import Balancer
from lplb_ext.balance.ops import ALL_RANKS, OWN

OLD, NEW = [0, 1, 2, 3, 0, 0], [0, 1, 2, 3, 0, 1]


def ids_on(device, rows=6):
    """Expert 1 only: all on slot 1 under OLD, and half on slot 5 under NEW."""
    return torch.ones(rows, 2, dtype=torch.int32, device=device)


def assert_uses(placement, slots):
    expected = [slots.numel(), 0] if placement is OLD else [slots.numel() // 2] * 2
    assert [int((slots == slot).sum()) for slot in (1, 5)] == expected


def test_opcheck(device):
    ids, valid = ids_on(device), torch.tensor([4], device=device)
    counts = torch.ones(2, 4, dtype=torch.int32, device=device)
    phy2log, _, options = setup = Balancer(NEW, 2, tile=2).to(device)._setup()
    statistics = counts.new_zeros(6), torch.tensor(True, device=device), valid
    ops = torch.ops.lplb
    for op, arguments in [
        (ops._count_picks, (ids, None, options, None, None)),
        (ops._count_picks, (ids.T, phy2log, options, valid, None)),
        (ops._plan_quotas, (counts, *setup)),
        (ops._place_copies, (counts, *setup)),
        (ops._dispatch_picks, (ids.T, counts, ALL_RANKS, *setup, 1, valid, None)),
        (ops._dispatch_picks, (ids.long(), counts[0], OWN, *setup, 0, None, 3)),
        (ops._look_up_picks, (ids.T, None, *setup, 0, valid, None, None)),
        (ops._look_up_and_count, (ids, None, *setup, 1, None, 3, 100, *statistics)),
        (ops._route_picks, (ids.T, counts, ALL_RANKS, *setup, 1, valid, None)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("as_tensor", [False, True])
def test_one_compiled_graph_serves_every_batch_and_placement(device, as_tensor):
    balancer = Balancer(OLD, 2).to(device)
    compiled = torch.compile(balancer, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for placement, rows, valid in [(OLD, 7, 3), (NEW, 9, 8), (OLD, 2000, 1500)]:
            balancer.update(placement)
            slots = compiled(
                ids_on(device, rows), torch.tensor(valid, device=device) if as_tensor else valid
            )
            assert_uses(placement, slots[:valid])
            assert (slots[valid:] == -1).all()


@pytest.mark.usefixtures("fresh_compiler")
def test_route_and_lookup_compile(device):
    balancer = Balancer(NEW, 2, tile=2).to(device)

    def both(ids):
        return *balancer.route(ids), balancer.lookup(ids)

    compiled = torch.compile(both, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for ids in ids_on(device, 7), ids_on(device, 3000):
            torch.testing.assert_close(compiled(ids), both(ids))


@pytest.mark.usefixtures("fresh_compiler")
def test_reduce_overhead(device):
    balancer = Balancer(OLD, 2).to(device)
    compiled = torch.compile(balancer, fullgraph=True, mode="reduce-overhead")
    for placement in (OLD, OLD, OLD, NEW, OLD):
        balancer.update(placement)
        assert_uses(placement, compiled(ids_on(device)))


@pytest.mark.parametrize("rows", [6, 6000])
def test_a_captured_graph_uses_the_new_placement(cuda, rows):
    balancer, ids = Balancer(OLD, 2).to(cuda), ids_on(cuda, rows)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        slots = balancer(ids)
    for placement in (OLD, NEW):
        balancer.update(placement)
        graph.replay()
        assert_uses(placement, slots)


def test_a_captured_graph_survives_a_change_of_planner(cuda):
    unsplit = torch.arange(400) // 2
    balancer, ids = Balancer(unsplit.to(cuda), 100), torch.arange(3000, device=cuda) % 170
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        slots = balancer(ids)
    for placement in (unsplit.roll(1), unsplit):
        balancer.update(placement)
        graph.replay()
        assert torch.equal(slots.cpu(), Balancer(placement, 100)(ids.cpu()))


def test_runs_on_the_current_stream_and_does_not_wait(cuda):
    balancer, ids = Balancer(NEW, 2).to(cuda), ids_on(cuda)
    stream = torch.cuda.Stream()
    late = torch.zeros_like(ids)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        balancer.plan(balancer.count(balancer(ids)))  # loads the kernels
        torch.cuda._sleep(1_000_000_000)
        slots = balancer(late.copy_(ids))
        quotas = balancer.plan(balancer.count(late))
        assert not stream.query()
    stream.synchronize()
    assert_uses(NEW, slots)
    assert quotas.tolist() == [0, 6, 0, 0, 0, 6]


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ([0, 1, 2, 0, 0, 0], "expert 3 has no slot"),
        ([0, 1, 2, 3, 4, 0], "phy2log[4] is 4, but needs to be an expert from 0 to 3"),
        ([0, 1, 2, 3], "phy2log has shape (4,), but needs (6,)"),
    ],
)
@pytest.mark.parametrize("loaded", [False, True])
def test_a_refused_placement_leaves_the_old_one(device, placement, message, loaded):
    balancer = Balancer(NEW, 2).to(device)
    install = (lambda p: balancer.load_state_dict({"phy2log": p})) if loaded else balancer.update
    with pytest.raises(ValueError, match=re.escape(message)):
        install(torch.tensor(placement))
    assert balancer.phy2log.tolist() == NEW
    assert_uses(NEW, balancer(ids_on(device)))


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict(device, assign):
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(Balancer(NEW, 2)).to(device).state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    assert {key: value.tolist() for key, value in state.items()} == {"0.phy2log": NEW}
    model = torch.nn.Sequential(Balancer(OLD, 2)).to("cpu" if assign else device)
    model.load_state_dict(state, assign=assign)
    assert_uses(NEW, model(ids_on(device)))


def test_the_module_owns_its_placement(device):
    given = torch.tensor(OLD, device=device)
    balancer = Balancer(given, 2).half()
    twin = copy.deepcopy(balancer)
    balancer.update(NEW)
    assert given.tolist() == OLD
    assert_uses(NEW, balancer(ids_on(device)))
    assert_uses(OLD, twin.cpu()(ids_on("cpu")))


def test_made_in_inference_mode_and_updated_outside(device):
    with torch.inference_mode():
        balancer = Balancer(OLD, 2).to(device)
    balancer.update(NEW)
    assert_uses(NEW, balancer(ids_on(device)))
    balancer.load_state_dict({"phy2log": torch.tensor(OLD)})
    assert_uses(OLD, balancer(ids_on(device)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_experts": 5}, "expert 4 has no slot"),
        ({"num_ranks": 4}, "phy2log has 6 slots, but needs a multiple of num_ranks, 4"),
        ({"rank": 2}, "rank is 2, but needs to be from 0 to 1"),
        ({"tile": 0}, "tile is 0, but needs to be from 1 to 2147483647"),
        ({"tile": -128}, "tile is -128, but needs to be from 1 to"),
        ({"num_experts": 2049}, "the number of experts is 2049, but needs to be from 1 to 2048"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Balancer(**{"phy2log": OLD, "num_ranks": 2, **arguments})


@pytest.mark.parametrize("tile", [128.0, "128", None, True])
def test_a_tile_that_is_no_int(tile):
    with pytest.raises(TypeError, match=f"tile is {tile!r}, but needs to be an int"):
        Balancer(OLD, 2, tile=tile)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, t: b(t.float()), "topk_ids has dtype float32, but needs int32 or int64"),
        (lambda b, t: b(t, -1), "num_valid is -1, but needs to be at least 0"),
        (lambda b, t: b(t, t[0]), "num_valid has shape (4,), but needs one element"),
        (lambda b, t: b(t, t[0, 0].bool()), "num_valid has dtype bool, but needs int32 or int64"),
        (lambda b, t: b.plan(t.T), "counts has shape (4, 2), but needs (..., 4)"),
        (lambda b, t: b.plan(t.half()), "counts has dtype float16, but needs int32 or int64"),
        (lambda b, t: b.dispatch(t, t[0], 0), "counts_by_rank has shape (4,), but needs (2, 4)"),
        (lambda b, t: b.dispatch(t, t, 2), "rank is 2, but needs to be from 0 to 1"),
        (lambda b, t: b.dispatch(t, t.to("meta"), 0), "counts_by_rank is on meta, but needs to be"),
    ],
)
def test_bad_calls(device, call, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        call(Balancer(OLD, 2).to(device), torch.ones(2, 4, dtype=torch.int32, device=device))


def test_mixed_devices(cuda):
    with pytest.raises(
        RuntimeError, match="topk_ids is on cuda:0, but needs to be on cpu, like the balancer"
    ):
        Balancer(OLD, 2)(ids_on(cuda))
    with pytest.raises(RuntimeError, match="num_valid is on cpu, but needs to be on cuda:0"):
        Balancer(OLD, 2).to(cuda)(ids_on(cuda), torch.tensor(1))
