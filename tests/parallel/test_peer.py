"""`transport="peer"` against one process and against the collective transport."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lplb_ext import BalancedExperts, Balancer, ExpertParallel, swiglu, training
from lplb_ext.parallel.transport import peer_memory
from tests.parallel.borrowing import (
    EXPERTS,
    HIDDEN,
    Model,
    batch,
    copies_made,
    plain_experts,
    random_weights,
)
from tests.parallel.models import CHECKPOINTING, assert_close, own_part
from tests.parallel.shared_memory import StreamsAsRanks, peer_memory_on
from tests.parallel.test_balanced import (
    assert_same_gradients,
    backward,
    own_batch,
    own_weights,
    routing,
)
from tests.parallel.test_on_one_rank import by_indexing
from tests.processes import on_ranks, run_python

COMPUTES = {"swiglu": swiglu, "own": by_indexing}
each_compute = pytest.mark.parametrize("compute", COMPUTES)


def layer_of(compute, transport="peer", **options):
    options = {"min_tokens": 0, "max_tokens": 64, "transport": transport, **options}
    return BalancedExperts(EXPERTS, COMPUTES[compute], dist.group.WORLD, **options)


def model_of(device, compute, dtype=torch.float64, transport="peer", **options):
    model = Model(lambda: layer_of(compute, transport), **options)
    for experts in model.experts:
        experts.layer.balancer.record()
        for weight in experts.parameters():
            weight.data = weight.data.chunk(dist.get_world_size())[dist.get_rank()].clone()
    return model.to(device, dtype)


def with_peer_memory(test):
    @functools.wraps(test)
    def run(**arguments):
        with peer_memory_on(arguments["device"]), patch.object(peer_memory, "TIMEOUT_SECONDS", 60):
            test(**arguments)

    return run


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
@each_compute
@on_ranks(2, 4)
@with_peer_memory
def test_two_layers_that_are_each_called_twice_before_backward(device, compute, checkpointing):
    model, twin = model_of(device, compute, checkpointing=checkpointing), Model()
    for seed, tokens in enumerate([48, 1, 64]):  # the gradients accumulate
        results = []
        for one, (x, skip) in (model, own_batch(device, seed, tokens)), (twin, batch(seed, tokens)):
            results.append(backward(lambda x, skip, one=one: one(one(x, skip) / 4, skip), x, skip))
        assert_close(results[0], [*map(own_part, results[1])])
    assert_same_gradients(model, twin)
    assert copies_made(model) > 0


@pytest.mark.parametrize("lora", [False, True])
@on_ranks(2, 4)
@with_peer_memory
def test_it_gives_the_bits_of_the_collective_transport(device, lora):
    results = []
    for transport in "peer", "collective":
        model = model_of(device, "swiglu", torch.bfloat16, transport, lora=lora)
        x, skip = own_batch(device, 0)
        results.append(
            [*backward(model, x.bfloat16(), skip), *(w.grad for w in model.parameters())]
        )
    assert_close(*results, 0)


@pytest.mark.parametrize(
    "options",
    [{"spare": 0}, {"spare": 1}, {"tile": 8}, {"min_tokens": 256}, {"ranks_per_node": 1}],
    ids=str,
)
@each_compute
@on_ranks(2)
@with_peer_memory
def test_the_buffers_hold_a_full_batch_for_one_rank(device, compute, options):
    x, _ = batch(0, 128)
    ids, gates = torch.tensor([[0, 0], [0, 1], [2, 3], [0, -1]]).repeat(32, 1), x[:, :2]
    weights = own_weights(device)
    weights["down"] = weights["down"].mT.contiguous().mT
    own = (tensor.chunk(2)[dist.get_rank()].to(device) for tensor in (x, ids, gates))
    y = layer_of(compute, **options)(*own, weights)
    assert_close(y, plain_experts(x, ids, gates, random_weights()).chunk(2)[dist.get_rank()])


@pytest.mark.parametrize("fill_empty", [False, True])
@each_compute
@on_ranks(2)
@with_peer_memory
def test_expert_parallel_across_a_move(device, compute, fill_empty):
    placements = [0, 1, -1, 2, 0, -1, 3, 4, 5, 6, 7, -1], [-1, 7, 6, 5, 4, 3, -1, -1, 2, 1, 0, 7]
    balancer = Balancer(placements[0], 2, exchange_group=dist.group.WORLD, fill_empty=fill_empty)
    options = {"max_tokens": 48, "transport": "peer"}
    layer = ExpertParallel(random_weights(), COMPUTES[compute], balancer.to(device), **options)
    layer, exact = (
        copy.deepcopy(layer),
        {n: w.requires_grad_() for n, w in random_weights().items()},
    )
    for placement in placements:
        layer.move(placement)
        (y := layer(*map(own_part, routing(device)))).square().sum().backward()
        (expected := plain_experts(*routing("cpu"), exact)).square().sum().backward()
        assert_close(y, own_part(expected))
    training.sync_gradients(layer, average=False)
    for name, weight in layer.weights.named_parameters():
        assert_close(layer._slots.by_expert(weight.grad), exact[name].grad)


@each_compute
@on_ranks(2)
@with_peer_memory
def test_autograd_keeps_no_shared_memory(device, compute):
    model, saved = model_of(device, compute), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        saved.append(model(*own_batch(device, 0)))
    areas = [a for m in peer_memory.PeerMemory.every for made in m._areas.values() for a in made]
    assert len(areas) > 5
    for start, size in ((area.own.data_ptr(), len(area.own)) for area in areas):
        assert not any(start <= tensor.data_ptr() < start + size for tensor in saved)


@each_compute
@on_ranks(2)
@with_peer_memory
def test_a_step_compiles_whole_and_can_be_captured(device, compute):
    """Rank 1 has no tokens, so nothing there seems to need the layer's results."""
    torch.compiler.reset()
    dtype = torch.bfloat16 if compute == "swiglu" else torch.float32
    layers = [layer_of(compute) for _ in range(2)]
    weights = {n: w.detach().to(dtype).requires_grad_() for n, w in own_weights(device).items()}
    x, ids, gates = (t.to(dtype) if t.is_floating_point() else t for t in routing(device))
    x, ids, gates = own_part(x).requires_grad_(), own_part(ids).clone(), own_part(gates)

    def step(forward):
        y = forward(layers[1], forward(layers[0], x, ids), ids)
        return y, *torch.autograd.grad(y.sum(), [x, *weights.values()])

    def eager(layer, x, ids):
        return layer(x, ids, gates, weights) / 2

    compiled = torch.compile(eager, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_close(step(compiled), step(eager), 0.02 if compute == "swiglu" else 1e-5)
    if device == "cuda":
        x = x.detach().requires_grad_()
        weights.update({name: weight.detach().requires_grad_() for name, weight in weights.items()})
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step(compiled), step(eager)
        for _ in range(2):
            ids.copy_((ids + 3) % EXPERTS)
            graph.replay()
            assert_close(
                captured, (step(compiled), step(eager)), 0 if compute == "swiglu" else 1e-5
            )


@on_ranks(2)
@with_peer_memory
def test_wrong_weights_in_the_first_call_raise_on_all_ranks(device):
    layer, weights = layer_of("swiglu"), own_weights(device)
    wrong = {**weights, "down": weights["down"][1:]}
    with pytest.raises(ValueError, match=r"on rank 1, weights\['down'\] has shape"):
        layer(*map(own_part, routing(device)), wrong if dist.get_rank() else weights)


@pytest.mark.parametrize("device", ["cpu"])
@on_ranks(2)
@with_peer_memory
def test_on_a_cpu_ranks_out_of_step_or_absent_are_errors(device):
    group = dist.new_group()
    options = {"min_tokens": 0, "max_tokens": 64, "transport": "peer"}
    layers = [BalancedExperts(EXPERTS, swiglu, group, **options) for _ in range(2)]
    given = *map(own_part, routing(device)), own_weights(device)
    y = [layer(*given) for layer in layers][-1]
    if dist.get_rank() == 0:
        late = pytest.raises(RuntimeError, match="did not come in time")
        with patch.object(peer_memory, "TIMEOUT_SECONDS", 0.2), late:
            y.sum().backward()
    dist.barrier()
    group = dist.new_group()
    layers = [BalancedExperts(EXPERTS, swiglu, group, **options) for _ in range(2)]
    for layer in layers:
        layer(*given)
    with pytest.raises(RuntimeError, match="call different layers"):
        layers[dist.get_rank()](*given)


@on_ranks(2)
def test_without_peer_memory_the_error_names_the_other_transport(device):
    failure = patch("torch.distributed._symmetric_memory.empty", side_effect=RuntimeError("no P2P"))
    with failure, pytest.raises(RuntimeError, match=r'needs .*GPU.*Use transport="collective"'):
        BalancedExperts(EXPERTS, swiglu, dist.new_group(), max_tokens=8, transport="peer")


def test_it_needs_max_tokens():
    with pytest.raises(ValueError, match="needs max_tokens"):
        BalancedExperts(EXPERTS, swiglu, transport="peer")


def test_a_thousand_replays_with_changing_loads_while_ranks_run_ahead(cuda):
    """Each rank's graph draws its batch from a table, and counts the results that are wrong."""
    ranks, tokens, loads = 4, 40, 16
    home = np.pad(np.arange(EXPERTS).reshape(ranks, -1), [(0, 0), (0, 2)], constant_values=-1)
    peers, random = StreamsAsRanks(ranks, EXPERTS), torch.manual_seed(0)
    weights = {name: w.to(cuda, torch.bfloat16) for name, w in random_weights().items()}
    x, gates = (torch.rand(ranks, tokens, n).to(cuda, torch.bfloat16) for n in (HIDDEN, 2))
    popularity = torch.rand(loads, 1, 1, EXPERTS, generator=random) * 3
    table = (torch.rand(loads, ranks, tokens, EXPERTS) + popularity).topk(2).indices.to(cuda)

    def two_layers(layers, x, ids, gates, weights):
        given = [tensor.detach().requires_grad_() for tensor in (x, gates, *weights)]
        y = layers[1](layers[0](*given[:1], ids, *given[1:]), ids.flip(1), *given[1:])
        return y.detach(), *torch.autograd.grad(y.sum(), given)

    def plain(x, ids, gates, gate_up, down):
        return plain_experts(x, ids, gates, {"gate_up": gate_up, "down": down})

    whole = x.flatten(0, 1).double(), gates.flatten(0, 1).double()
    expected = [
        two_layers(
            [plain] * 2,
            whole[0],
            ids.flatten(0, 1),
            whole[1],
            [w.double() for w in weights.values()],
        )
        for ids in table
    ]
    expected = [torch.stack(results).float() for results in zip(*expected, strict=True)]
    plans = [
        [peers.layer(home.ravel().tolist(), r, tokens, n) for n in (0, 1)] for r in range(ranks)
    ]
    turns, wrong = torch.zeros(2, ranks, 1, dtype=torch.int64, device=cuda)

    def step(rank, counts=None):
        layers = [
            lambda x, ids, *others, plan=plan: plan(ids, counts).run_fused(x, *others)
            for plan in plans[rank]
        ]
        load, own = turns[rank] % loads, [w.chunk(ranks)[rank] for w in weights.values()]
        found = two_layers(layers, x[rank], table[load, rank][0], gates[rank], own)
        for ours, right in zip(found, (results[load][0] for results in expected), strict=True):
            error = (ours - right.chunk(ranks)[rank]).abs().max()
            wrong[rank] += ~(error <= 0.03 * right.abs().max())
        turns[rank] += 1

    counts = torch.stack([ids.flatten().bincount(minlength=EXPERTS) for ids in table[0]]).int()
    peers.warm_up(lambda rank: step(rank, counts))
    turns.zero_(), wrong.zero_()
    graphs, _ = peers.capture(step)
    torch.cuda.synchronize()
    for delays in np.random.default_rng(0).choice([0, 0, 300_000], size=(1000, ranks)).tolist():
        peers.replay(graphs, delays)
    torch.cuda.synchronize()
    assert turns.flatten().tolist() == [1000] * ranks
    assert not wrong.any()


FAILURES = {
    "did not come in time": "memories[0].barrier(layer)",
    "call different layers": (
        "for rank in 0, 1:\n"
        "    with torch.cuda.stream(peers.streams[rank]): memories[rank].barrier(layer, rank)"
    ),
}


@pytest.mark.parametrize("message", FAILURES)
def test_on_a_gpu_ranks_out_of_step_or_absent_are_errors(cuda, message):
    """In a process of its own, since CUDA is of no use afterwards."""
    done = run_python(
        "-c",
        "from tests.parallel.test_peer import *\n"
        "peer_memory.TIMEOUT_SECONDS, peers = 0.5, StreamsAsRanks(2, 2)\n"
        "memories, layer = peers.memories, torch.zeros(1, dtype=torch.int32).cuda()\n"
        f"{FAILURES[message]}\ntorch.cuda.synchronize()",
    )
    assert done.returncode == 1
    assert message in done.stderr


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "hidden"),
    [
        pytest.param(torch.bfloat16, 16, marks=pytest.mark.half_products),
        (torch.float32, 16),
        (torch.float32, 5),
    ],
)
def test_every_kernel_with_ranks_that_take_turns(cuda, dtype, hidden):
    """The sanitizers run one kernel at a time. So threads meet on the host, and not in kernels."""
    peers, turn = StreamsAsRanks(2, EXPERTS), threading.Barrier(2)
    weights = {n: w.to(cuda, dtype) for n, w in random_weights(hidden=hidden, inner=hidden).items()}
    x, ids, gates = routing(cuda)
    x, gates = x[:, :hidden].to(dtype), gates.to(dtype)
    counts = torch.stack(
        [part.flatten().bincount(minlength=EXPERTS) for part in ids.chunk(2)]
    ).int()
    plans = [peers.layer([0, 1, 2, 3, *[-1] * 4, 4, 5, 6, 7, *[-1] * 4], r, 24) for r in (0, 1)]
    alone = StreamsAsRanks(1, EXPERTS).memories[0]
    barrier_kernel, lock = peer_memory.PeerMemory.barrier, threading.Lock()

    def meet(memory, layer, *doing, **options):
        barrier_kernel(alone, layer, *doing)
        torch.cuda.synchronize()
        lock.release(), turn.wait(timeout=60), lock.acquire()

    def step(rank):
        own = [t.chunk(2)[rank].requires_grad_() for t in (x, gates, *weights.values())]
        with lock, torch.autograd.set_multithreading_enabled(False):
            y = plans[rank](ids.chunk(2)[rank], counts).run_fused(*own)
            return y, *torch.autograd.grad(y.sum(), own)

    with patch.object(peer_memory.PeerMemory, "barrier", meet), ThreadPoolExecutor(2) as threads:
        found = [torch.cat(parts) for parts in zip(*threads.map(step, (0, 1)), strict=True)]
    exact = [tensor.double().requires_grad_() for tensor in (x, gates, *weights.values())]
    y = plain_experts(exact[0], ids, exact[1], dict(zip(weights, exact[2:], strict=True)))
    for ours, right in zip(found, (y, *torch.autograd.grad(y.sum(), exact)), strict=True):
        assert_close(ours / right.abs().max(), right / right.abs().max(), 0.03)
