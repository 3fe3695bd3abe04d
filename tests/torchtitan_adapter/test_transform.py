"""torchtitan's own model, sharding and recomputation, with balancing and in one process without."""

import functools
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

pytest.importorskip(
    "torchtitan.config.transform",
    reason="needs torchtitan and torch 2.16; see make test-torchtitan",
    exc_type=ImportError,
)

from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import (
    LoRATransform,
    TokenDispatcherTransform,
    transform_model_config_,
)
from torchtitan.distributed import activation_remat, parallelism_context
from torchtitan.distributed.spmd_types import set_spmd_meshes
from torchtitan.models.common.activation import ClampedSwiGLU
from torchtitan.models.common.attention.attention import InnerAttention
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import DeepEPTokenDispatcher
from torchtitan.models.qwen3 import build_model_config

from lplb_ext.torchtitan import BalanceTransform
from tests.parallel.borrowing import whole
from tests.processes import on_ranks

TOKENS = 32
RECOMPUTATION = {
    "none": None,
    "default": activation_remat.DefaultActivationRematConfig,
    "full": activation_remat.FullActivationRematConfig,
}


class PlainAttention(InnerAttention):
    """torchtitan's own kernels have no backward on a CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, *, scale=None, **_):
        by_head = (tensor.transpose(0, 1) for tensor in (q_THK, k_THK, v_THV))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*by_head, is_causal=True, scale=scale, enable_gqa=True).transpose(0, 1)


def smallest_moe(parallelism, layers=2, experts="stock"):
    config = build_model_config("debugmodel_moe", parallelism=parallelism, seq_len=TOKENS)
    del config.layers[layers:]
    for layer in config.layers:
        layer.feed_forward.router.aux_loss = None  # it needs sums that the trainer takes
        sharding = layer.attention.inner_attention.sharding_config
        layer.attention.inner_attention = PlainAttention.Config(sharding_config=sharding)
    for _, routed, _, _ in config.traverse(RoutedExperts.Config):
        if experts == "clamped":
            routed.activation_fn = ClampedSwiGLU.Config()
    return config


@functools.cache  # torchtitan allows one set of meshes in a process
def two_replicas_of_two_ranks(device):
    sizes = {"dp_replicate": 1, "dp_shard": 4, "cp": 1, "tp": 1, "pp": 1, "ep": 2}
    with patch.object(parallelism_context, "device_type", device):
        context = parallelism_context.ParallelismContext(
            **sizes, world_size=4, enable_sequence_parallel=False
        )
        context.build_mesh()
    return context


def sharded(config, parallelism, device, recomputation):
    """As torchtitan's trainer does it, which itself needs a GPU."""
    context = two_replicas_of_two_ranks(device)
    with context.activate_spmd(), torch.device("meta"):
        model = config.build()
    model.parallelize(
        parallelism_context=context,
        training=TrainingConfig(mixed_precision_param="float32"),
        parallelism=parallelism,
        local_compile_regions=[],
        activation_remat=recomputation and recomputation(),
        dump_folder="",
    )
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no other
    # Some weights route evenly by chance, and need no copy. Each rank draws its own shard.
    torch.manual_seed(dist.get_rank())
    with context.activate_spmd(), torch.no_grad():
        model.to_empty(device=device).init_weights()
    return model, context


def loss_of(model, rank, device):
    """Few distinct tokens load the experts unevenly."""
    tokens = torch.randint(4, (TOKENS,), generator=torch.Generator().manual_seed(rank)).to(device)
    logits = model(tokens, torch.arange(TOKENS, device=device))
    return torch.nn.functional.cross_entropy(logits.float(), tokens.roll(-1))


@pytest.mark.parametrize(
    ("experts", "recomputation"),
    [*(("stock", kind) for kind in RECOMPUTATION), ("clamped", "default"), ("lora", "default")],
)
@on_ranks(4)
def test_the_smallest_moe_trains_with_the_gradients_of_one_process(device, experts, recomputation):
    others = [LoRATransform(rank=8, target_modules=["w13", "w2"])] if experts == "lora" else []
    parallelism = ParallelismConfig(expert_parallel_degree=2)
    transforms = [*others, BalanceTransform(min_tokens=0, target_imbalance=1)]
    config = transform_model_config_(smallest_moe(parallelism, experts=experts), transforms)
    model, context = sharded(config, parallelism, device, RECOMPUTATION[recomputation])
    plain = transform_model_config_(smallest_moe(ParallelismConfig(), experts=experts), others)
    plain = plain.build().to(device)
    with torch.no_grad():
        plain.init_weights()
    trained = {name: w for name, w in model.named_parameters() if w.requires_grad}
    optimizer, losses = torch.optim.AdamW(trained.values(), 1e-3, foreach=False), []

    with context.activate_spmd():
        layers = [m.balanced for m in model.modules() if isinstance(m, RoutedExperts)]
        for layer in layers:
            layer.balancer.record()
        for _ in range(3):
            optimizer.step(), optimizer.zero_grad()
            (loss := loss_of(model, dist.get_rank(), device)).backward()
            losses.append(loss.item())
    assert losses[-1] < losses[0]
    for balancer in (layer.balancer for layer in layers):
        assert (balancer.place(balancer.recording.recent()) != balancer.phy2log).any()

    set_spmd_meshes(dense_mesh=None, sparse_mesh=None, dense_sp_enabled=False)
    plain.load_state_dict({name: whole(tensor) for name, tensor in model.state_dict().items()})
    expected = [loss_of(plain, rank, device) for rank in range(4)]
    sum(expected).backward()
    assert losses[-1] == pytest.approx(expected[dist.get_rank()].item(), rel=2e-3)
    for name, weight in trained.items():  # the experts compute in bfloat16
        right = plain.get_parameter(name).grad
        assert (whole(weight.grad) - right).norm() < 0.03 * right.norm(), name


def test_what_is_refused_changes_nothing():
    config = smallest_moe(parallelism := ParallelismConfig(expert_parallel_degree=2))
    deepep = TokenDispatcherTransform(dispatcher=DeepEPTokenDispatcher, num_max_tokens_per_rank=8)
    with pytest.raises(ValueError, match="cannot be combined"):
        transform_model_config_(config, [BalanceTransform(), deepep])
    BalanceTransform().transform(config.layers[1])
    with pytest.raises(ValueError, match=r"layers\.1.*Only RoutedExperts itself"):
        BalanceTransform().transform(config)
    assert type(config.layers[0].feed_forward.routed_experts) is RoutedExperts.Config
    with pytest.raises(ValueError, match="nothing to balance"):
        BalanceTransform().transform(build_model_config("debugmodel", parallelism=parallelism))
    with pytest.raises(TypeError, match="redundant"):
        BalanceTransform(redundant=2)
