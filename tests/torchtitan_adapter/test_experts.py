"""The balanced module against torchtitan's own `RoutedExperts` in one process."""

from dataclasses import fields

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

pytest.importorskip("torchtitan")

from torchtitan.distributed.spmd_types import set_spmd_meshes
from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher

from lplb_ext import swiglu
from lplb_ext.integrations.torchtitan.experts import BalancedRoutedExperts
from tests.parallel.models import own_part
from tests.processes import on_ranks

EXPERTS, TOP_K, HIDDEN, INNER = 8, 2, 32, 16
ACTIVATIONS = {"swiglu": SwiGLU, "clamped": ClampedSwiGLU}


def stock_and_balanced(activation):
    config = RoutedExperts.Config(
        w13=GroupedLinear.Config(
            group_size=EXPERTS, in_features=HIDDEN, out_features=INNER, num_linears=2
        ),
        w2=GroupedLinear.Config(group_size=EXPERTS, in_features=INNER, out_features=HIDDEN),
        token_dispatcher=LocalTokenDispatcher.Config(num_experts=EXPERTS, top_k=TOP_K),
        activation_fn=ACTIVATIONS[activation].Config(),
    )
    same = {field.name: getattr(config, field.name) for field in fields(config)}
    return config.build(), BalancedRoutedExperts.Config(**same, balancing={"min_tokens": 0}).build()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@on_ranks(2, 4)
def test_outputs_and_gradients_with_padding(device, activation):
    def own_experts(tensor):
        return tensor.chunk(dist.get_world_size())[dist.get_rank()]

    torch.manual_seed(0)
    stock, ours = (module.to(device) for module in stock_and_balanced(activation))
    for name in "w13", "w2":
        whole = torch.nn.init.normal_(stock.get_submodule(name).weight, std=0.2)
        ours.get_submodule(name).weight = torch.nn.Parameter(own_experts(whole.detach()))
    x, is_padding = torch.randn(64, HIDDEN).to(device), torch.rand(64).to(device) < 0.2
    gates, ids = (torch.rand(64, EXPERTS) / torch.arange(1, EXPERTS + 1)).to(device).topk(TOP_K)
    expected = stock(x, gates, ids, ids.flatten().bincount(minlength=EXPERTS))
    expected = expected.masked_fill(is_padding[:, None], 0)
    expected.square().sum().backward()

    mesh = init_device_mesh(device, (dist.get_world_size(),), mesh_dim_names=("ep",))
    set_spmd_meshes(dense_mesh=mesh, sparse_mesh=mesh, dense_sp_enabled=False)
    (balancer := ours.balanced.balancer).record()
    found = ours(*map(own_part, (x, gates, ids)), None, padding_mask_T=own_part(is_padding))
    found.square().sum().backward()
    assert (ours.balanced.compute is swiglu) == (activation == "swiglu")
    assert (balancer.place(balancer.recording.total) != balancer.phy2log).any()
    assert balancer.recording.total.sum() == TOP_K * (~is_padding).sum()
    set_spmd_meshes(dense_mesh=None, sparse_mesh=None, dense_sp_enabled=False)

    # The experts compute in bfloat16.
    assert (found - own_part(expected)).norm() < 0.01 * expected.norm()
    for weight, right in zip(ours.parameters(), stock.parameters(), strict=True):
        assert (weight.grad - own_experts(right.grad)).norm() <= 0.02 * own_experts(
            right.grad
        ).norm()
