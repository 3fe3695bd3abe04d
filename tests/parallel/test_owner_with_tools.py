"""`ExpertParallel` under torch's tools: the result of one process, or an error in time."""

import copy
import io
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from lplb_ext import Balancer, ExpertParallel, training
from lplb_ext.parallel.owner import checkpoints
from tests.parallel.models import (
    EXPERTS,
    Model,
    PlainExperts,
    adam,
    assert_close,
    assert_slots_hold,
    backward,
    batch,
    feed_forward,
    gradient,
    own_part,
    parallel_model,
    placement,
    step,
    weights_of,
)
from tests.processes import on_ranks

NO_COPIES = [0, 1, 2, 3, 4, 5]


def trained_pair(device, steps=1, **options):
    model, twin = parallel_model(device, **options), Model(PlainExperts)
    ours, theirs = adam(model), adam(twin)
    for seed in range(steps):
        step(model, ours, seed), step(twin, theirs, seed)
    return model, ours, twin, theirs


def move_all(model, seed, *optimizer):
    for layer in model.layers:
        assert layer.move(placement(layer.balancer.num_ranks, seed), *optimizer) > 0


def assert_step_is_refused(model, optimizer, message):
    before = [weight.detach().clone() for weight in model.parameters()]
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_close(list(model.parameters()), before, 0)


@on_ranks(2, 4)
def test_an_optimizer_follows_moves_that_it_was_not_given_to(device):
    model, ours, twin, theirs = trained_pair(device)
    assert training.rebalance(model) > 0
    step(model, ours, 1), step(twin, theirs, 1)
    move_all(model, 3), move_all(model, 4)
    assert_close(training.optimizer_state_dict(model, ours)["state"], theirs.state_dict()["state"])
    move_all(model, 5), move_all(model, 6, ours)
    step(model, ours, 2), step(twin, theirs, 2)
    assert_slots_hold(model, twin)


@pytest.mark.parametrize("average", [False, True])
@on_ranks(2, 4)
def test_a_sync_after_each_micro_batch(device, average):
    model, twin = parallel_model(device), Model(PlainExperts)
    for seed in range(3):
        backward(model, seed), backward(twin, seed)
        for _ in range(1 + seed):
            training.sync_gradients(model, average=average)
        model.layers[0].sync_gradients()
        model.layers[1].move(placement(dist.get_world_size(), seed))
    for weight in twin.parameters():
        weight.grad /= dist.get_world_size() if average else 1
    assert_slots_hold(model, twin, gradient)


@pytest.mark.parametrize("group_size", [1, 2])
@on_ranks(4)
def test_groups_are_replicas(device, group_size):
    group = dist.new_subgroups(group_size)[0]
    model, twin = parallel_model(device, group=group), Model(PlainExperts)
    ours, theirs = adam(model), adam(twin)
    for seed in range(3):
        ours.zero_grad(), theirs.zero_grad()
        for micro_batch in seed, seed + 9:
            backward(model, micro_batch), backward(twin, micro_batch)
            training.sync_gradients(model, average=False)
        expected = nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        assert_close(training.clip_grad_norm_(model, 0.5), expected)
        ours.step(), theirs.step()
        training.rebalance(model, ours)
    assert_slots_hold(model, twin)  # which also needs the placements to be the same


@on_ranks(4)
def test_groups_that_train_different_models_name_their_group(device):
    group = dist.new_subgroups(2)[0]
    model = parallel_model(device, group=group)
    with torch.no_grad():
        model.routers[0] += dist.get_rank() // 2
    backward(model, 0)
    with pytest.raises(ValueError, match=r"routers\.0 differs between ranks 0 and 2.*`group`"):
        training.sync_gradients(model)
    training.sync_gradients(model, group=group)
    training.clip_grad_norm_(model, 1.0, group=group)
    training.rebalance(model, group=group)
    gradients = [torch.empty_like(model.routers[0]) for _ in range(4)]
    dist.all_gather(gradients, model.routers[0].grad)
    assert [torch.equal(gradients[0], other) for other in gradients] == [True, True, False, False]


@on_ranks(2, 4)
def test_every_scaler_skips_the_step_when_one_expert_overflows(device):
    model = parallel_model(device, phy2log=[*NO_COPIES, 0, -1], dtype=torch.float32)
    optimizer, scaler = adam(model), torch.amp.GradScaler(device, init_scale=1024)
    before = [weight.detach().clone() for weight in model.parameters()]
    for overflows in True, False:
        optimizer.zero_grad()
        x, skip = (own_part(tensor).to(device) for tensor in batch(0))
        scaler.scale(model(x.float(), skip).sum()).backward()
        if overflows and dist.get_rank() == 0:
            model.layers[1].weights.down.grad[1, 2, 3] = torch.inf
        training.sync_gradients(model)
        scaler.step(optimizer), scaler.update()
        assert scaler.get_scale() == 512
        assert all(map(torch.equal, model.parameters(), before)) == overflows


@on_ranks(2)
def test_a_distributed_checkpoint_loads_in_place(device, tmp_path):
    model, _, twin, _ = trained_pair(device)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    resumed = parallel_model(device, seed=3)
    dcp.load(resumed.state_dict(), checkpoint_id=tmp_path)
    assert_slots_hold(resumed, twin)


@on_ranks(2)
def test_writes_into_the_state_dict_reach_the_slots(device):
    model, twin = parallel_model(device), Model(PlainExperts)
    for one in model, twin:
        with torch.inference_mode():
            state = one.state_dict()
        state["layers.0.weights.up"][2:4, 1] = 7
        state["layers.0.weights.scale"].data.mul_(2)
        torch.neg(state["layers.1.weights.up"][0], out=state["layers.1.weights.up"][5])
        state["layers.1.weights.down"].clone().zero_()
        copy.deepcopy(state)["layers.1.weights.down"].zero_()
    assert_slots_hold(model, twin)
    torch.save(model.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert {type(tensor) for tensor in loaded.values()} == {torch.Tensor}


@on_ranks(2, 4)
def test_torchs_distributed_checkpoint_of_the_optimizer(device, tmp_path):
    model, ours, twin, theirs = trained_pair(device, steps=2)
    move_all(model, 7)
    names = "model", "optimizer"
    dcp.save(dict(zip(names, get_state_dict(model, ours), strict=True)), checkpoint_id=tmp_path)
    resumed = parallel_model(device, seed=3)
    state = dict(zip(names, get_state_dict(resumed, optimizer := adam(resumed)), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(
        resumed, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    step(resumed, optimizer, 2), step(twin, theirs, 2)
    assert_slots_hold(resumed, twin)


@on_ranks(2)
def test_the_optimizers_own_state_dict_across_a_move(device, tmp_path):
    model, ours, twin, theirs = trained_pair(device)
    torch.save(ours.state_dict(), tmp_path / str(dist.get_rank()))
    move_all(model, 7, ours)
    (optimizer := adam(model)).load_state_dict(torch.load(tmp_path / str(dist.get_rank())))
    step(model, optimizer, 1), step(twin, theirs, 1)
    assert_slots_hold(model, twin)
    optimizer.load_state_dict(torch.load(tmp_path / "0"))
    assert_step_is_refused(model, optimizer, "the state of another rank")


@on_ranks(4)
def test_gathering_on_one_rank_as_a_groups_first_call(device):
    model = parallel_model(device, group=dist.new_group())
    expected = weights_of(0) if dist.get_rank() == 0 else {}
    assert_close(model.layers[0].gather_weights(rank=0), expected)


@on_ranks(2)
def test_saving_on_the_first_rank_alone_is_an_error_and_no_hang(device):
    model = parallel_model(device)
    if dist.get_rank() == 0:
        refused = pytest.raises(RuntimeError, match="on all ranks")
        with patch.object(checkpoints, "PATIENCE_SECONDS", 0.2), refused:
            model.state_dict()
    dist.barrier()
    assert_close(model.state_dict(), Model(PlainExperts).state_dict())


@on_ranks(2)
def test_wrappers_that_take_slots_for_replicas_are_refused(device):
    model, mesh = parallel_model(device), init_device_mesh(device, (2,))
    for one in model, copy.deepcopy(model):
        with pytest.raises(ValueError, match=r"would overwrite layers\.0.*BalancedExperts"):
            nn.parallel.DistributedDataParallel(one)
        with pytest.raises(ValueError, match=r"FSDP would mix up.*BalancedExperts"):
            fully_shard(one.layers[0], mesh=mesh)
        assert_slots_hold(one, Model(PlainExperts))
    nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(device))


@pytest.mark.parametrize(
    "options", [{}, {"fill_empty": True}, {"phy2log": NO_COPIES}], ids=["copies", "fill", "none"]
)
@on_ranks(2)
def test_a_step_with_no_sync_is_refused(device, options):
    model = copy.deepcopy(parallel_model(device, **options))
    optimizer = adam(model, fused=True)
    step(model, optimizer, 0)
    backward(model, 1)
    assert_step_is_refused(model, optimizer, "no sync_gradients")
    with pytest.raises(RuntimeError, match="call sync_gradients"):
        training.clip_grad_norm_(model, 1.0)
    model.layers[0].move(model.layers[0].balancer.phy2log.flip(0))
    assert_step_is_refused(model, optimizer, "no sync_gradients")


@on_ranks(2)
def test_a_step_with_a_closure_and_a_gradient_for_the_input_alone(device):
    model, ours, twin, theirs = trained_pair(device)
    move_all(model, 1)

    def closure(syncs=True):
        ours.zero_grad()
        backward(model, 1)
        if syncs:
            training.sync_gradients(model, average=False)
        x, skip = (own_part(tensor).to(device) for tensor in batch(2))
        torch.autograd.grad(model(x.requires_grad_(), skip).sum(), x)

    with pytest.raises(RuntimeError, match="no sync_gradients"):
        ours.step(closure=lambda: closure(syncs=False))
    ours.step(closure), step(twin, theirs, 1)
    assert_slots_hold(model, twin)


def test_an_average_by_hand_is_refused_after_a_move(device):
    layer = ExpertParallel(weights_of(0), feed_forward, Balancer(NO_COPIES, 1)).to(device)
    average, converted = copy.deepcopy(layer), copy.deepcopy(layer)
    layer.move(NO_COPIES[::-1])
    for ours, theirs in zip(average.parameters(), layer.parameters(), strict=True):
        ours.data.lerp_(theirs.data, 0.5)
    with pytest.raises(RuntimeError, match="Move an average together"):
        average.state_dict()
    assert_close(converted.float().gather_weights(), weights_of(0), 1e-6)


@pytest.mark.parametrize("foreach", [None, True])
@on_ranks(2)
def test_torchs_clipping_by_norm_is_refused_and_other_uses_are_not(device, foreach):
    model, ours, twin, theirs = trained_pair(device, steps=0)
    backward(model, 0), backward(twin, 0)
    training.sync_gradients(model, average=False)
    for one in model, twin:
        nn.utils.clip_grad_value_(one.parameters(), 0.5, foreach=foreach)
        for weight in one.parameters():
            nn.utils.get_total_norm(weight.grad)
            weight.grad.mul_(0.5)
    training.clip_grad_norm_(model, 0.1), nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
    ours.step(), theirs.step()
    assert_slots_hold(model, twin)
    backward(model, 1)
    training.sync_gradients(model)
    with pytest.raises(RuntimeError, match=r"training\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)


@on_ranks(2)
def test_optimizers_that_mix_slots_are_refused(device):
    model = parallel_model(device, phy2log=[*NO_COPIES, 0, 1])
    backward(model, 0)
    training.sync_gradients(model)
    optimizer = torch.optim.Adafactor(model.parameters())
    assert_step_is_refused(model, optimizer, "Adafactor does not treat each element alone")
    with torch.no_grad():  # an unknown one
        for weight in model.parameters():
            weight -= weight.grad / weight.grad.norm()
    backward(model, 1)
    with pytest.raises(RuntimeError, match=r"the copies of expert \d differ"):
        training.sync_gradients(model)


@pytest.mark.parametrize("use_buffers", [False, True])
@on_ranks(2)
def test_an_average_is_right_if_it_moves_along_and_else_refused(device, use_buffers):
    model, ours, twin, theirs = trained_pair(device)
    moved, left, expected = (
        AveragedModel(one, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=use_buffers)
        for one in (model, model, twin)
    )
    reference = copy.deepcopy(model)
    for seed in 1, 2:
        for average, one in (moved, model), (left, model), (expected, twin):
            average.update_parameters(one)
        step(model, ours, seed), step(twin, theirs, seed)
        move_all(model, seed, ours), move_all(moved.module, seed)
    assert_slots_hold(moved.module, expected.module)
    for use in left.state_dict, lambda: backward(left.module, 0):
        with pytest.raises(RuntimeError, match="average"):
            use()
    assert_slots_hold(reference, trained_pair(device)[2])
    backward(reference, 0)


@pytest.mark.parametrize("name", ["routers.1", "layers.0.weights.up"])
@on_ranks(2)
def test_ranks_that_start_from_different_weights_are_refused(device, name):
    model = parallel_model(device, phy2log=[0, 1, 2, 3, 4, 5, 0, 1])
    with torch.no_grad():
        model.get_parameter(name).add_(dist.get_rank())
    backward(model, 0)
    with pytest.raises((ValueError, RuntimeError), match="start from the same weights"):
        training.sync_gradients(model)


def test_a_tie_between_layers_is_refused(device):
    shared = {name: nn.Parameter(weight) for name, weight in weights_of(0).items()}

    def make_experts(_):
        return ExpertParallel(shared, feed_forward, Balancer(NO_COPIES, 1))

    model = Model(make_experts).to(device)
    assert_step_is_refused(model, adam(model), "the tie would be lost")
    model.layers[1] = copy.deepcopy(model.layers[0])
    adam(model).step()


@on_ranks(2)
def test_a_move_between_forward_and_backward_is_refused(device):
    model = parallel_model(device, dtype=torch.float32)
    x, skip = (own_part(tensor).to(device) for tensor in batch(0))
    with torch.autocast(device, torch.bfloat16):
        before = model(x.float(), skip)
        move_all(model, 1)
        assert_close(model(x.float(), skip), before, 0.05)
    with pytest.raises(RuntimeError, match="have moved between"):
        before.sum().backward()


@on_ranks(2)
def test_layers_that_are_called_in_different_orders_are_refused(device):
    model = parallel_model(device)
    x, _ = (own_part(tensor).to(device) for tensor in batch(0))
    with pytest.raises(ValueError, match="the layer that is called"):
        model.layers[dist.get_rank()](x, x[:, :2].long() % EXPERTS, x[:, :2])


@on_ranks(2)
def test_a_balancer_that_is_updated_on_one_rank_is_an_error_on_all(device):
    model = parallel_model(device)
    backward(model, 0)
    if dist.get_rank() == 1:
        model.layers[0].balancer.update(placement(2, 1))
    with pytest.raises((RuntimeError, ValueError), match=r"change it with ExpertParallel\.move"):
        backward(model, 0)
