"""What `ExpertParallel` adds to the experts' own work, on one rank, and the memory of a move."""

import time
from functools import partial

import torch
from torch import Tensor

from benchmarks.measure import Call, data_folder, print_table, scratch_bytes
from lplb_ext import Balancer, ExpertParallel

EXPERTS, TOP_K, HIDDEN, INNER = 8, 8, 7168, 2048  # one of DeepSeek-V3's 32 ranks


def feed_forward(x: Tensor, ends: Tensor, up: Tensor, down: Tensor) -> Tensor:
    gate, value = torch._grouped_mm(x, up.mT, ends).chunk(2, 1)
    return torch._grouped_mm(torch.nn.functional.silu(gate) * value, down.mT, ends)


def wall_us(call: Call, calls: int = 20) -> float:
    """The layer waits for the host, so it cannot be timed in a graph."""
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / calls


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").div(64).requires_grad_()


def row(layer: ExpertParallel, tokens: int) -> list[object]:
    ids = torch.rand(tokens, EXPERTS, device="cuda").argsort(1)
    ends = (tokens * torch.arange(1, EXPERTS + 2, device="cuda").clamp(max=EXPERTS)).int()
    weights = dict(layer.weights.named_parameters())
    calls = [
        partial(feed_forward, random(tokens * TOP_K, HIDDEN), ends, **weights),
        partial(layer, random(tokens, HIDDEN), ids, random(tokens, TOP_K)),
    ]
    with torch.no_grad():
        forward = [wall_us(call) for call in calls]
    both = [wall_us(lambda call=call: call().square().sum().backward()) for call in calls]
    return [f"{tokens:,}", *(f"{time:,.0f}" for time in forward + both)]


def main() -> None:
    data_folder(__doc__)
    if not torch.cuda.is_available():
        return
    weights = {"up": random(EXPERTS, 2 * INNER, HIDDEN), "down": random(EXPERTS, HIDDEN, INNER)}
    layer = ExpertParallel(weights, feed_forward, Balancer([*range(EXPERTS), 0], 1).cuda())
    header = ["tokens", "forward: experts", "layer", "with backward: experts", "layer"]
    print_table(header, (row(layer, tokens) for tokens in (128, 512, 4096)))
    layer.sync_gradients()
    (optimizer := torch.optim.AdamW(layer.parameters())).step()
    extra = scratch_bytes(partial(layer.move, [1, 0, *range(2, EXPERTS), 0], optimizer))
    slots = 2 * sum(weight[0].nbytes for weight in layer.parameters())
    print_table(
        ["MiB of weights that move, each with Adam's state", "more memory, MiB"],
        [[slots >> 20, extra >> 20]],
    )


if __name__ == "__main__":
    main()
