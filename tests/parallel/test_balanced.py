"""`BalancedExperts` against the same experts in one process. Rank 1 has no tokens in any test."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lplb_ext import BalancedExperts, save_loads, swiglu
from lplb_ext.parallel.transport.collective import Sizes
from tests.parallel.borrowing import (
    COMPUTES,
    EXPERTS,
    HIDDEN,
    Model,
    balanced_model,
    batch,
    copies_made,
    gated,
    plain_experts,
    random_weights,
    shard,
    whole,
)
from tests.parallel.models import CHECKPOINTING, adam, assert_close, own_part
from tests.processes import on_ranks

each_compute = pytest.mark.parametrize("compute", COMPUTES)


def line_of_ranks(device):
    return init_device_mesh(device, (dist.get_world_size(),))


def sharded_model(device, compute, as_dtensors=True, **options):
    model = balanced_model(compute, **options).to(device)
    return shard(model, line_of_ranks(device), [Shard(0)], as_dtensors)


def own_batch(device, seed, tokens=48):
    return [own_part(tensor).to(device) for tensor in batch(seed, tokens)]


def backward(model, x, skip):
    y = model(x.requires_grad_(), skip)
    y.sin().sum().backward()
    return y.detach(), x.grad


def assert_same_gradients(model, twin, tolerance=1e-10):
    """The routers' are summed here, as a data-parallel wrapper would."""
    for (name, ours), theirs in zip(model.named_parameters(), twin.parameters(), strict=True):
        if theirs.grad is None:
            assert ours.grad is None
            continue
        found, expected = whole(ours.grad), theirs.grad
        if "routers" in name:
            dist.all_reduce(found)
        elif found.shape != expected.shape:
            expected = expected.chunk(dist.get_world_size())[dist.get_rank()]
        assert_close(found, expected, tolerance)


def routing(device, tokens=48):
    """For a single layer: x, ids and gates. Most picks are for rank 0."""
    x, _ = batch(0, tokens)
    gates, ids = (x[:, :EXPERTS] - torch.arange(EXPERTS)).topk(2)
    return [tensor.to(device) for tensor in (x, ids, gates)]


def own_weights(device):
    parts = {name: w.chunk(dist.get_world_size()) for name, w in random_weights().items()}
    return {name: part[dist.get_rank()].to(device).requires_grad_() for name, part in parts.items()}


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
@each_compute
@on_ranks(2, 4)
def test_outputs_and_gradients(device, compute, checkpointing):
    model = sharded_model(device, compute, as_dtensors=False, checkpointing=checkpointing)
    twin = Model()
    for seed, tokens in enumerate([48, 1, 0, 200]):  # the gradients accumulate
        expected = backward(twin, *batch(seed, tokens))
        assert_close(backward(model, *own_batch(device, seed, tokens)), [*map(own_part, expected)])
    assert_same_gradients(model, twin)
    assert copies_made(model) > 0
    assert not model.experts[0].layer.state_dict()
    if dist.get_rank() == dist.get_world_size() - 1:
        assert not model.experts[0].down.grad[-1].any()


@pytest.mark.parametrize("lora", [False, True])
@each_compute
@on_ranks(2, 4)
def test_dtensors_that_are_trained_or_frozen_and_computed(device, compute, lora):
    model, twin = sharded_model(device, compute, lora=lora), Model(lora=lora)
    backward(model, *own_batch(device, 0)), backward(twin, *batch(0))
    assert_same_gradients(model, twin)
    assert copies_made(model) > 0


@each_compute
@on_ranks(4)
def test_two_replicas_as_dtensors(device, compute):
    mesh = init_device_mesh(device, (2, 2))
    model = balanced_model(compute, mesh.get_group(1)).to(device)
    shard(model, mesh, [Replicate(), Shard(0)])
    backward(model, *own_batch(device, 0)), backward(twin := Model(), *batch(0))
    assert_same_gradients(model, twin)


def fsdp_model(device, compute, on_meta=False, **options):
    """Two replicas of each expert, which FSDP shards between them, as torchtitan does."""
    ranks = dist.get_world_size()
    mesh = init_device_mesh(device, (2, ranks // 2), mesh_dim_names=("replica", "expert"))
    model = balanced_model(compute, mesh.get_group("expert"), **options)
    shard(model.to("meta" if on_meta else device), mesh["expert"], [Shard(0)])
    for experts in model.experts:
        fully_shard(experts, mesh=mesh["replica"], reshard_after_forward=True)
        experts.set_gradient_divide_factor(ranks)
        experts.set_force_sum_reduction_for_comms(True)  # gloo has no other
    return fully_shard(model, mesh=line_of_ranks(device))


def step(model, optimizer, seed, device=None):
    """On the mean of the ranks' losses. Without `device`, for the twin."""
    optimizer.zero_grad()
    if device is None:
        (model(*batch(seed)).sin().sum() / dist.get_world_size()).backward()
    else:
        model(*own_batch(device, seed)).sin().sum().backward()
    # torch takes a norm over one mesh at a time.
    norms = [nn.utils.clip_grad_norm_(part.parameters(), 0.5) for part in model.children()]
    optimizer.step()
    return [whole(norm) for norm in norms]


def assert_same_weights(model, twin):
    assert_close({name: whole(w) for name, w in model.state_dict().items()}, twin.state_dict())


@pytest.mark.parametrize("checkpointing", [None, "full"])
@each_compute
@on_ranks(4)
def test_fsdp_with_replicas_and_torchs_clipping(device, compute, checkpointing):
    model, twin = fsdp_model(device, compute, checkpointing=checkpointing), Model()
    ours, theirs = adam(model, foreach=False), adam(twin)
    for seed in range(3):
        expected = step(twin, theirs, seed)
        assert min(expected) > 0.5
        assert_close(step(model, ours, seed, device), expected)
    assert_same_weights(model, twin)
    assert copies_made(model) > 0


@on_ranks(4)
def test_a_distributed_checkpoint_resumes_a_model_from_the_meta_device(device, tmp_path):
    model, twin = fsdp_model(device, "swiglu"), Model()
    ours, theirs = adam(model, foreach=False), adam(twin)
    step(model, ours, 0, device), step(twin, theirs, 0)
    names = "model_state_dict", "optim_state_dict"
    dcp.save(dict(zip(names, get_state_dict(model, ours), strict=True)), checkpoint_id=tmp_path)

    resumed = fsdp_model(device, "swiglu", on_meta=True).to_empty(device=device)
    optimizer = adam(resumed, foreach=False)
    state = dict(zip(names, get_state_dict(resumed, optimizer), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(resumed, optimizer, **state)
    step(resumed, optimizer, 1, device), step(twin, theirs, 1)
    assert_same_weights(resumed, twin)


@on_ranks(2)
def test_a_layer_that_is_made_on_the_meta_device(device):
    with torch.device("meta"):
        layer = BalancedExperts(EXPERTS, swiglu, dist.group.WORLD, min_tokens=0)
    with torch.inference_mode():  # which must leave nothing behind that training cannot use
        layer(*map(own_part, routing(device)), own_weights(device))
    y = layer(*map(own_part, routing(device)), own_weights(device))
    assert_close(y, own_part(plain_experts(*routing("cpu"), random_weights())))


@on_ranks(2, 4)
def test_every_scaler_skips_the_step_when_one_expert_overflows(device):
    model = sharded_model(device, "swiglu").float()
    optimizer = torch.optim.SGD(model.experts.parameters(), 0.1)
    scaler, (x, skip) = torch.amp.GradScaler(device, init_scale=1024), own_batch(device, 0)
    before = [weight.to_local().clone() for weight in model.experts.parameters()]
    for overflows in True, False:
        optimizer.zero_grad()
        scaler.scale(model(x.float(), skip).sum()).backward()
        if overflows and dist.get_rank() == 0:
            model.experts[1].down.grad.to_local()[0, 0, 0] = torch.inf
        scaler.step(optimizer), scaler.update()
        assert scaler.get_scale() == 512
        after = [weight.to_local() for weight in model.experts.parameters()]
        assert all(map(torch.equal, before, after)) == overflows


@each_compute
@on_ranks(2, 4)
def test_autocast(device, compute):
    layer = BalancedExperts(EXPERTS, COMPUTES[compute], dist.group.WORLD, min_tokens=0)
    weights = {n: w.detach().float().requires_grad_() for n, w in own_weights(device).items()}
    x, ids, gates = map(own_part, routing(device))
    with torch.autocast(device, torch.bfloat16):
        y = layer(x.float(), ids, gates.float(), weights)
    assert y.dtype == torch.bfloat16
    y.sum().backward()
    exact = {name: weight.requires_grad_() for name, weight in random_weights().items()}
    (expected := plain_experts(*routing("cpu"), exact)).sum().backward()
    scale = expected.abs().max().item()
    assert_close(y / scale, own_part(expected / scale), 0.02)
    for name, weight in weights.items():
        right, scale = exact[name].grad, exact[name].grad.abs().max().item()
        assert weight.grad.dtype == torch.float32
        right = right.chunk(dist.get_world_size())[dist.get_rank()]
        assert_close(weight.grad / scale, right / scale, 0.02)


@on_ranks(2)
def test_ddp_is_refused_unless_it_ignores_the_experts(device):
    wrapper = nn.parallel.DistributedDataParallel
    with pytest.raises(ValueError, match=r"takes weights.* for a replica"):
        wrapper(sharded_model(device, "swiglu", as_dtensors=False))(*own_batch(device, 0))
    model = sharded_model(device, "swiglu", as_dtensors=False)
    experts = [name for name, _ in model.experts.named_parameters("experts")]
    wrapper._set_params_and_buffers_to_ignore_for_model(model, experts)
    assert_close(wrapper(model)(*own_batch(device, 0)), own_part(Model()(*batch(0))))


@on_ranks(2)
def test_a_deep_copy_has_its_own_weights(device):
    model, twin = sharded_model(device, "own"), Model()
    reference = copy.deepcopy(model)
    with torch.no_grad():
        model.experts[0].down.zero_()
    backward(reference, *own_batch(device, 0)), backward(twin, *batch(0))
    assert_same_gradients(reference, twin)
    assert all(weight.grad is None for weight in model.parameters())


@each_compute
@on_ranks(2, 4)
def test_padding_that_holds_nan(device, compute):
    layer = BalancedExperts(EXPERTS, COMPUTES[compute], dist.group.WORLD, min_tokens=0)
    x, ids, gates = map(own_part, routing(device))
    expected = own_part(plain_experts(*routing("cpu"), random_weights()))
    padded = [nn.functional.pad(t, (0, 0, 0, 3), value=torch.nan) for t in (x, gates)]
    for valid in len(x), torch.tensor(len(x), device=device):
        weights = own_weights(device)
        given = [tensor.clone().requires_grad_() for tensor in padded]
        y = layer(given[0], nn.functional.pad(ids, (0, 0, 0, 3)), given[1], weights, valid)
        assert_close(y, nn.functional.pad(expected, (0, 0, 0, 3)))
        y.sum().backward()
        assert all(tensor.grad.isfinite().all() for tensor in (*given, *weights.values()))


class Readers(TorchDispatchMode):
    """Notes the ops that read a whole tensor and give one of its size."""

    def __init__(self, tensor):
        super().__init__()
        self.tensor, self.copying = tensor, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        leaves = [t for t in torch.utils._pytree.tree_leaves(args) if isinstance(t, torch.Tensor)]
        is_read = any(torch._C._is_alias_of(t, self.tensor) for t in leaves)
        is_new = isinstance(result, torch.Tensor) and not torch._C._is_alias_of(result, self.tensor)
        if (
            is_read
            and is_new
            and result.shape[1:] == self.tensor.shape[1:]
            and "empty" not in str(op)
        ):
            self.copying.append(op)
        return result


@each_compute
@on_ranks(2)
def test_own_weights_are_never_copied_and_sizes_are_read_once(device, compute):
    layer = BalancedExperts(EXPERTS, COMPUTES[compute], dist.group.WORLD, min_tokens=0)
    weights = own_weights(device)
    with Readers(weights["down"]) as readers, patch.object(Sizes, "read", wraps=Sizes.read) as read:
        layer(*map(own_part, routing(device)), weights).sum().backward()
        assert (readers.copying, read.call_count) == ([], 1)
        weights["down"].clone()
        assert readers.copying


@pytest.mark.parametrize(
    ("options", "has_copies"),
    [
        ({}, False),
        ({"min_tokens": 25}, False),
        ({"min_tokens": 24}, True),
        ({"min_tokens": 0, "spare": 0}, False),
        ({"min_tokens": 0, "target_imbalance": 2}, False),
        ({"min_tokens": 0, "ranks_per_node": 1}, False),
        ({"min_tokens": 0, "spare": 1, "tile": 8, "max_tokens": 48}, True),
    ],
    ids=str,
)
@on_ranks(2)
def test_when_copies_are_made(device, options, has_copies):
    rows = []

    def compute(x, ends, **weights):
        rows.append(len(x))
        return gated(x, ends, **weights)

    layer = BalancedExperts(EXPERTS, compute, dist.group.WORLD, **options)
    y = layer(*map(own_part, routing(device)), own_weights(device))
    assert_close(y, own_part(plain_experts(*routing("cpu"), random_weights())))
    if dist.get_rank() == 1:
        assert (len(rows) == 2) == has_copies
    else:
        assert (sum(rows) < 80) == has_copies


FAULTS = {
    r"\(3, 16, 8\), but needs \(4, \.\.\.\)|\(1, 16, 8\), but needs \(2, \.\.\.\)": lambda w: w[1:],
    "the shape of down differs": lambda w: w[:, 1:],
    "the dtype of down differs": lambda w: w.float(),
    "whether down needs a gradient differs": lambda w: w.detach(),
    "needs to be a tensor": lambda w: w.tolist(),
}


@pytest.mark.parametrize("message", FAULTS)
@on_ranks(2, 4)
def test_wrong_weights_on_one_rank_raise_on_all(device, message):
    layer, weights = BalancedExperts(EXPERTS, gated, dist.group.WORLD), own_weights(device)
    given = list(map(own_part, routing(device)))
    wrong = {**weights, "down": FAULTS[message](weights["down"])}
    with pytest.raises((ValueError, TypeError), match=message):
        layer(*given, wrong if dist.get_rank() == 1 else weights)
    assert_close(layer(*given, weights), own_part(plain_experts(*routing("cpu"), random_weights())))


@on_ranks(2)
def test_too_many_tokens_raise_on_all_ranks_before_any_row_moves(device):
    layer = BalancedExperts(EXPERTS, swiglu, dist.group.WORLD, max_tokens=47)
    refused = pytest.raises(ValueError, match="x has 48 tokens, but max_tokens is 47")
    with patch.object(dist, "all_to_all_single") as all_to_all, refused:
        layer(*map(own_part, routing(device)), own_weights(device))
    all_to_all.assert_not_called()


@on_ranks(2)
def test_weights_that_are_sharded_in_another_way_are_refused(device):
    layer = BalancedExperts(EXPERTS, swiglu, dist.group.WORLD)
    mesh = line_of_ranks(device)
    weights = {n: distribute_tensor(w, mesh, [Shard(1)]) for n, w in random_weights(4).items()}
    with pytest.raises(ValueError, match="sharded only by expert"):
        layer(*map(own_part, routing(device)), weights)
    with pytest.raises(ValueError, match="needs to divide among 2 ranks"):
        BalancedExperts(3, swiglu, dist.group.WORLD)


@on_ranks(2)
def test_float8_rows_and_weights_travel(device):
    def compute(x, ends, scale):
        slots = torch.bucketize(torch.arange(len(x), device=device), ends, right=True)
        return x.double() * scale.double()[slots]

    x, ids, gates = routing(device)
    x, scale = x.to(torch.float8_e4m3fn), x[:EXPERTS].to(torch.float8_e5m2)
    layer = BalancedExperts(EXPERTS, compute, dist.group.WORLD, min_tokens=0)
    y = layer(*map(own_part, (x, ids, gates)), {"scale": scale.chunk(2)[dist.get_rank()]})
    expected = (x.double()[:, None] * scale.double()[ids] * gates[..., None]).sum(1)
    assert_close(y, own_part(expected))


def test_one_rank_records_if_asked(device, tmp_path):
    layer, given = BalancedExperts(EXPERTS, swiglu), routing(device)
    layer.balancer.record()
    weights = {name: weight.to(device) for name, weight in random_weights().items()}
    assert_close(layer(*given, weights), plain_experts(*given, weights))
    assert_close(layer.balancer.recording.total, given[1].flatten().bincount(minlength=EXPERTS))
    save_loads(nn.Sequential(layer), tmp_path / "loads.npz")
    assert not [*layer.parameters(), *layer.buffers()]


def call(weights, x=None, compute=swiglu):
    given = routing("cpu")
    return BalancedExperts(EXPERTS, compute)(given[0] if x is None else x, *given[1:], weights)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BalancedExperts(0, swiglu), "num_experts is 0"),
        (lambda: BalancedExperts(2, None), "needs to be callable"),
        (lambda: BalancedExperts(2, swiglu, spare=-1), "spare is -1"),
        (lambda: BalancedExperts(2, swiglu, max_tokens=0), "max_tokens is 0"),
        (lambda: BalancedExperts(2, swiglu, transport="nccl"), "transport is 'nccl'"),
        (lambda: call({}), "weights is empty"),
        (lambda: call({"up": torch.ones(EXPERTS)}), "swiglu needs gate_up and down"),
        (lambda: call(random_weights(hidden=HIDDEN + 1)), r"\(experts, 2 \* inner, hidden\)"),
        (lambda: call(random_weights(), torch.ones(48, HIDDEN)), "need to be all bfloat16"),
        (lambda: call({"up": torch.ones(EXPERTS, device="meta")}), "up is on meta"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
