"""A model that passes its sharded experts to `BalancedExperts`, and its twin in one process."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.functional import silu

from lplb_ext import BalancedExperts, swiglu
from tests.parallel.models import recomputed

EXPERTS, TOP_K, HIDDEN, INNER = 8, 2, 16, 8


def gated(x, ends, gate_up, down):
    """The same experts as `swiglu`, as a user would write them."""
    outputs = []
    for rows, first, second in zip(x.tensor_split(ends[:-1].tolist()), gate_up, down, strict=True):
        left, right = (rows @ first.T).chunk(2, 1)
        outputs.append((silu(left) * right) @ second.T)
    return torch.cat(outputs)


COMPUTES = {"swiglu": swiglu, "own": gated}


def plain_experts(x, ids, gates, weights):
    """Every expert on every token, and no routing."""
    left, right = (x @ weights["gate_up"].mT).chunk(2, -1)
    outputs = (silu(left) * right) @ weights["down"].mT
    picked = (ids == torch.arange(len(outputs), device=x.device)[:, None, None]) * gates
    return (outputs * picked.sum(2, keepdim=True)).sum(0)


def random_weights(experts=EXPERTS, hidden=HIDDEN, inner=INNER, seed=0):
    random = torch.Generator().manual_seed(seed)
    shapes = {"gate_up": (experts, 2 * inner, hidden), "down": (experts, hidden, inner)}
    return {
        name: torch.randn(shape, generator=random, dtype=torch.float64) / shape[2] ** 0.5
        for name, shape in shapes.items()
    }


class Experts(nn.Module):
    """With `lora`, the weights are frozen, and those that it passes are computed."""

    def __init__(self, layer, seed, lora):
        super().__init__()
        self.layer, self.lora = layer, lora
        for name, weight in random_weights(seed=seed).items():
            self.register_parameter(name, nn.Parameter(weight, requires_grad=not lora))
        if lora:
            self.left = nn.Parameter(self.down[:, :, :2].clone())
            self.right = nn.Parameter(self.down[:, :2].clone())

    def forward(self, x, ids, gates):
        down = self.down + self.left @ self.right if self.lora else self.down
        return self.layer(x, ids, gates, {"gate_up": self.gate_up, "down": down})


class Model(nn.Module):
    """Two blocks, whose routers favour the first experts. `skip` marks picks that are padding."""

    def __init__(self, make_layer=lambda: plain_experts, checkpointing=None, lora=False):
        super().__init__()
        self.checkpointing = checkpointing
        self.routers = nn.ParameterList(
            random_weights(seed=9 + i)["down"].sum(2) / 3 for i in (0, 1)
        )
        self.experts = nn.ModuleList(Experts(make_layer(), seed, lora) for seed in (0, 1))

    def block(self, index, x, skip):
        favour = x.new_tensor([4, 3, 1, 0, 0, 0, -1, -99])  # the last expert gets nothing
        gates, ids = (x @ self.routers[index].T + favour).softmax(1).topk(TOP_K)
        return x + self.experts[index](x, ids.masked_fill(skip, -1), gates)

    def forward(self, x, skip):
        for index in 0, 1:
            if self.checkpointing is None:
                x = self.block(index, x, skip)
            else:
                x = recomputed(self.checkpointing, self.block, index, x, skip)
        return x


def balanced_model(compute, group=None, min_tokens=0, **options):
    """With whole experts, which the caller shards."""

    def make_layer():
        ranks = group or dist.group.WORLD
        layer = BalancedExperts(EXPERTS, COMPUTES[compute], ranks, min_tokens=min_tokens)
        layer.balancer.record()
        return layer

    return Model(make_layer, **options)


def shard(model, mesh, placements, as_dtensors=True):
    for experts in model.experts:
        for name, whole in list(experts.named_parameters()):
            part = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)
            part = part if as_dtensors else part.to_local()
            experts.register_parameter(name, nn.Parameter(part, whole.requires_grad))
    return model


def copies_made(model):
    """In the recorded batches of all the model's layers."""
    balancers = [one.balancer for one in model.modules() if isinstance(one, BalancedExperts)]
    return sum(
        int(((one.place(one.recording.recent()) >= 0) & (one.phy2log < 0)).sum())
        for one in balancers
    )


def batch(seed, tokens=48):
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(tokens, HIDDEN, generator=random, dtype=torch.float64)
    return x, torch.rand(tokens, TOP_K, generator=random) < 0.15


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
