"""Two MoE layers in a row: on many ranks, and as their plain twin in one process."""

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lplb_ext import Balancer, ExpertParallel, training

EXPERTS, TOP_K, WIDTH, INNER = 6, 2, 5, 7  # odd sizes put copies into kernels' scalar tails


def feed_forward(x, ends, up, down, scale):
    """It skips an idle slot, and so leaves that out of autograd's graph."""
    parts = enumerate(x.tensor_split(ends[:-1].tolist()))
    return torch.cat([(r @ up[s]).tanh() @ down[s] * scale[s] for s, r in parts if len(r)])


def weights_of(seed, dtype=torch.float64):
    random = torch.Generator().manual_seed(seed)
    shapes = {"up": (WIDTH, INNER), "down": (INNER, WIDTH), "scale": ()}
    return {n: torch.randn(EXPERTS, *s, generator=random).to(dtype) for n, s in shapes.items()}


class PlainExperts(nn.Module):
    """Every expert on every token, and no routing."""

    def __init__(self, weights):
        super().__init__()
        self.weights = nn.ParameterDict(weights.items())

    def forward(self, x, ids, gates):
        w = self.weights
        outputs = (x @ w["up"]).tanh() @ w["down"] * w["scale"][:, None, None]
        picked = (ids == torch.arange(EXPERTS)[:, None, None]) * gates
        return (outputs * picked.sum(2, keepdim=True)).sum(0)


CHECKPOINTING = [None, "full", "reentrant", "selective"]


def recomputed(kind, function, *arguments):
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        kept = [torch.ops.aten.mm.default, torch.ops.aten.topk.default]
        options["context_fn"] = lambda: create_selective_checkpoint_contexts(kept)
    return checkpoint(function, *arguments, **options)


class Model(nn.Module):
    """The picks that `skip` marks become padding."""

    def __init__(self, make_experts, checkpointing=None, dtype=torch.float64):
        super().__init__()
        self.checkpointing = checkpointing
        self.routers = nn.ParameterList(weights_of(9 + i, dtype)["up"].sum(2) / 3 for i in range(2))
        self.layers = nn.ModuleList(make_experts(weights_of(i, dtype)) for i in range(2))

    def block(self, index, x, skip):
        favour = x.new_tensor([3, 1, 0, 0, -1, -99])  # the last expert gets nothing
        gates, ids = (x @ self.routers[index].T + favour).softmax(1).topk(TOP_K)
        return x + self.layers[index](x, ids.masked_fill(skip, -1), gates)

    def forward(self, x, skip):
        for index in range(2):
            if self.checkpointing is None:
                x = self.block(index, x, skip)
            else:
                x = recomputed(self.checkpointing, self.block, index, x, skip)
        return x


def placement(ranks, seed, empty=1):
    """With copies, some of them on one rank, and `empty` empty slots."""
    rng = np.random.default_rng(seed)
    copies = rng.integers(0, 3, max(ranks * (2 + 4 // ranks), 8) - EXPERTS - empty)
    return rng.permutation([*range(EXPERTS), *copies, *[-1] * empty]).tolist()


def parallel_model(device, seed=0, fill_empty=False, phy2log=None, group=None, **options):
    group = group or dist.group.WORLD
    ranks = dist.get_world_size(group)
    phy2log = phy2log or placement(ranks, seed, empty=2 if fill_empty else 1)

    def make_experts(weights):
        balancer = Balancer(phy2log, ranks, exchange_group=group, fill_empty=fill_empty)
        balancer.record(4)
        return ExpertParallel(weights, feed_forward, balancer)

    return Model(make_experts, **options).to(device)


def batch(seed, tokens=24):
    """The whole batch, of which `own_part` takes a rank's."""
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(tokens, WIDTH, generator=random, dtype=torch.float64)
    return x, torch.rand(tokens, TOP_K, generator=random) < 0.15


def own_part(tensor):
    """Rank 1 is idle."""
    cuts = {1: [], 2: [len(tensor)], 4: [len(tensor) // 2] * 2 + [len(tensor) - 1]}
    return tensor.tensor_split(cuts[dist.get_world_size()])[dist.get_rank()]


def backward(model, seed, tokens=24):
    """The output and x's gradient: of the whole batch on the twin, else of this rank's part."""
    x, skip = batch(seed, tokens)
    if isinstance(model.layers[0], ExpertParallel):
        x, skip = own_part(x).to(model.routers[0]), own_part(skip).to(model.routers[0].device)
    y = model(x.requires_grad_(), skip)
    y.sin().sum().backward()
    return y.detach(), x.grad


def assert_close(found, expected, tolerance=1e-10):
    torch.testing.assert_close(
        found, expected, rtol=tolerance, atol=tolerance, check_device=False, check_dtype=False
    )


def assert_slots_hold(model, twin, of=lambda weight: weight, tolerance=1e-10):
    """Each slot against its expert in the twin, and all of an expert's copies bit for bit."""
    for ours, theirs in zip(model.routers, twin.routers, strict=True):
        assert_close(of(ours), of(theirs), tolerance)
    for layer, plain in zip(model.layers, twin.layers, strict=True):
        phy2log = layer.balancer.phy2log.cpu().repeat(
            dist.get_world_size() // layer.balancer.num_ranks
        )
        for name, weight in layer.weights.named_parameters():
            parts = [torch.empty_like(weight) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, of(weight).detach())
            by_slot = torch.cat(parts).cpu()
            assert not by_slot[phy2log < 0].any()
            for expert, expected in enumerate(of(plain.weights[name])):
                first, *others = by_slot[phy2log == expert]
                assert_close(first, expected, tolerance)
                assert all(torch.equal(first, other) for other in others)


def gradient(weight):
    return weight.grad


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, **options)


def step(model, optimizer, seed):
    optimizer.zero_grad()
    backward(model, seed)
    if isinstance(model.layers[0], ExpertParallel):
        training.sync_gradients(model, average=False)
    optimizer.step()
