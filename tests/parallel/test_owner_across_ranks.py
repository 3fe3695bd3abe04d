"""`ExpertParallel` against the same experts in one process. With a GPU, all ranks share it."""

import itertools
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as distributed_checkpoint

from lplb_ext import Balancer, ExpertParallel, training
from tests.parallel.models import (
    CHECKPOINTING,
    EXPERTS,
    Model,
    PlainExperts,
    adam,
    assert_close,
    assert_slots_hold,
    backward,
    gradient,
    own_part,
    parallel_model,
    placement,
    step,
)
from tests.parallel.models import batch as whole_batch
from tests.processes import on_ranks


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
@pytest.mark.parametrize("fill_empty", [False, True])
@on_ranks(2, 4)
def test_outputs_and_gradients(device, fill_empty, checkpointing):
    for tokens in 1, 40:
        model = parallel_model(device, tokens, fill_empty, checkpointing=checkpointing)
        twin = Model(PlainExperts)
        for seed in 1, 2:  # the gradients accumulate
            expected = backward(twin, seed, tokens)
            assert_close(backward(model, seed, tokens), tuple(map(own_part, expected)))
        training.sync_gradients(model, average=False)
        assert_slots_hold(model, twin, gradient)
        routed = [(~whole_batch(seed, tokens)[1]).sum().item() for seed in (1, 2)]
        recorded = model.layers[0].balancer.recording.recent().sum(1).tolist()
        assert recorded == [picks for picks in routed if picks]


@on_ranks(2, 4)
def test_that_copies_are_fetched(device):
    ranks = dist.get_world_size()
    home = np.pad(
        np.reshape([0, 1, 2, 3, 4, 5, 5, 5], (ranks, -1)), [(0, 0), (0, 2)], constant_values=-1
    )
    model = parallel_model(device, fill_empty=True, phy2log=home.ravel().tolist())
    twin = Model(PlainExperts)
    assert_close(backward(model, 0, 200)[0], own_part(backward(twin, 0, 200)[0]))
    for layer in model.layers:
        assert (layer.balancer.place(layer.balancer.recording.total) >= 0).sum() > 8
    training.sync_gradients(model, average=False)
    assert_slots_hold(model, twin, gradient)


@on_ranks(2, 4)
def test_syncs_between_passes_and_the_norm(device):
    model, twin = parallel_model(device), Model(PlainExperts)
    for seed in range(3):
        backward(model, seed), backward(twin, seed)
        for layer in [*model.layers] * seed:
            layer.sync_gradients()
    training.sync_gradients(model)
    for weight in twin.parameters():
        weight.grad /= dist.get_world_size()
    expected = torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
    assert expected > 0.5
    assert_close(training.clip_grad_norm_(model, 0.5), expected)
    assert_slots_hold(model, twin, gradient)


@on_ranks(2, 4)
def test_training_with_moves(device):
    optimizers = [
        adam,
        lambda model: adam(model, foreach=True, amsgrad=True),
        lambda model: adam(model, fused=device == "cuda"),
        lambda model: torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9),
    ]
    for fill_empty, make_optimizer in itertools.product([False, True], optimizers):
        model, twin = parallel_model(device, fill_empty=fill_empty), Model(PlainExperts)
        ours, theirs = make_optimizer(model), make_optimizer(twin)
        for seed in range(4):
            for index, layer in enumerate(model.layers):
                layer.move(placement(dist.get_world_size(), seed + 9 * index, empty=2), ours)
            step(model, ours, seed), step(twin, theirs, seed)
        assert_slots_hold(model, twin)
        if not fill_empty:
            training.rebalance(model, ours)
        step(model, ours, 5), step(twin, theirs, 5)
        assert_slots_hold(model, twin)


@on_ranks(2, 4)
def test_a_move_between_two_backward_passes(device):
    model, twin = parallel_model(device), Model(PlainExperts)
    for seed in 1, 2:
        backward(model, seed), backward(twin, seed)
        model.layers[0].move(placement(dist.get_world_size(), seed))
    training.sync_gradients(model, average=False)
    assert_slots_hold(model, twin, gradient)


@on_ranks(2, 4)
def test_that_only_changed_slots_travel(device):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    old = [0, 1, 2, 0, 3, 4, 5, 3]
    model = parallel_model(device, phy2log=old)
    step(model, optimizer := adam(model), 0)
    optimizer.zero_grad()
    layer = model.layers[0]
    addresses = [weight.data_ptr() for weight in layer.parameters()]
    with patch.object(dist, "P2POp", wraps=dist.P2POp) as message:
        assert layer.move([*old[:-1], 1], optimizer) == 1
    slot_bytes = sum(weight[0].nbytes for weight in layer.parameters())
    travelled = sum(call.args[1].nbytes for call in message.call_args_list)
    assert travelled == (3 * slot_bytes if rank in (0, ranks - 1) else 0)  # with Adam's two
    assert addresses == [weight.data_ptr() for weight in layer.parameters()]


@on_ranks(2, 4)
def test_refused_moves(device):
    ranks, is_last = dist.get_world_size(), dist.get_rank() == dist.get_world_size() - 1
    model, twin = parallel_model(device), Model(PlainExperts)
    ours, theirs = adam(model), adam(twin)
    step(model, ours, 0), step(twin, theirs, 0)
    good, layer = placement(ranks, 5), model.layers[0]
    for arguments, message in [
        (([0] * len(good), ours), f"on rank {ranks - 1}, expert 1 has no slot"),
        ((good[1:], ours), "phy2log has shape"),
        ((placement(ranks, 6), ours), "phy2log differs between ranks"),
        ((good, None), "the optimizer's state differs"),
        ((good, theirs), "holds none of this layer's weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.move(*(arguments if is_last else (good, ours)))
        assert layer.balancer.phy2log.tolist() == placement(ranks, 0)
    step(model, ours, 1), step(twin, theirs, 1)
    assert_slots_hold(model, twin)


@on_ranks(2, 4)
def test_checkpoints(device, tmp_path):
    model, twin = parallel_model(device), Model(PlainExperts)
    ours, theirs = adam(model), adam(twin)
    step(model, ours, 0), step(twin, theirs, 0)
    state, moments = model.state_dict(), training.optimizer_state_dict(model, ours)
    assert_close(state, twin.state_dict())
    for rank in None, 1:
        gathered = model.layers[1].gather_weights(rank)
        expected = dict(twin.layers[1].weights) if rank in (None, dist.get_rank()) else {}
        assert_close(gathered, expected)

    distributed_checkpoint.save(state, checkpoint_id=tmp_path / "checkpoint")
    resumed = parallel_model(device, seed=3)
    distributed_checkpoint.load(read := resumed.state_dict(), checkpoint_id=tmp_path / "checkpoint")
    resumed.load_state_dict(read)
    training.load_optimizer_state_dict(resumed, optimizer := adam(resumed), moments)
    step(resumed, optimizer, 1), step(twin, theirs, 1)
    assert_slots_hold(resumed, twin)

    alone = dist.new_subgroups(1)[0]
    single = parallel_model(device, phy2log=[5, 4, 3, 2, 1, 0, 0], group=alone)
    single.load_state_dict(resumed.state_dict())
    assert_close(single.state_dict(), twin.state_dict())


@on_ranks(2, 4)
def test_bfloat16(device):
    """With torch's grouped product, against float64."""
    torch.manual_seed(0)
    weight, x = torch.randn(EXPERTS, 16, 32).bfloat16() / 4, torch.randn(64, 16).bfloat16()
    gates, ids = torch.rand(64, EXPERTS).mul(torch.arange(EXPERTS) + 1).topk(2)
    exact = [t.double().requires_grad_() for t in (weight, x, gates)]
    expected = torch.einsum("ti,tkio,tk->to", exact[1], exact[0][ids], exact[2])
    expected.square().sum().backward()
    for fill_empty in False, True:
        phy2log = placement(dist.get_world_size(), 0, empty=2)
        options = {"exchange_group": dist.group.WORLD, "fill_empty": fill_empty}
        layer = ExpertParallel(
            {"w": weight},
            lambda x, ends, w: torch._grouped_mm(x, w, ends),
            Balancer(phy2log, dist.get_world_size(), **options),
        ).to(device)
        own_x, own_gates = (own_part(t).to(device).requires_grad_() for t in (x, gates))
        y = layer(own_x, own_part(ids).to(device), own_gates)
        assert y.dtype == torch.bfloat16
        y.square().sum().backward()
        layer.sync_gradients()
        by_expert = layer._slots.by_expert(layer.weights.w.grad)
        for found, right, part in zip(
            (y, by_expert, own_x.grad, own_gates.grad),
            (expected, *(t.grad for t in exact)),
            (own_part, torch.clone, own_part, own_part),
            strict=True,
        ):
            assert_close(found / right.abs().max().item(), part(right / right.abs().max()), 0.02)
