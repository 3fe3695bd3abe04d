"""The layer on one rank, beside its experts alone and beside transformers' and Liger's layers."""

import copy
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

import lplb_ext
from benchmarks.measure import Call, data_folder, device_us, print_table, scratch_bytes
from lplb_ext import BalancedExperts, Balancer, ExpertParallel, swiglu
from lplb_ext.parallel.layout import Layout

TOP_K, TOKENS = 8, (16, 128, 1024, 4096)


class Sizes(NamedTuple):
    """Of one rank's experts."""

    name: str
    experts: int
    hidden: int
    inner: int


MODELS = Sizes("Qwen3-30B", 16, 2048, 768), Sizes("DeepSeek-V3", 8, 7168, 2048)


class Contender(NamedTuple):
    forward: Callable[[], Tensor]
    inputs: list[Tensor]  # that get a gradient

    def with_backward(self) -> Call:
        d_y = torch.randn_like(self.forward())
        return lambda: torch.autograd.grad(self.forward(), self.inputs, d_y)


def wall_us(calls: dict[str, Call], repeats: int = 20, runs: int = 15) -> dict[str, float]:
    """Medians. The calls take turns in random order, since a hot GPU lowers its clock."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    order, shuffler = list(calls.items()), Random(0)
    for _ in range(1 + runs):
        shuffler.shuffle(order)
        for name, call in order:
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) * 1e6 / repeats)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def graph_us(calls: dict[str, Call], repeats: int = 20) -> dict[str, float]:
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    for name, graph in graphs.items():
        calls[name]()
        with torch.cuda.graph(graph):
            for _ in range(repeats):
                calls[name]()
    times = wall_us({name: graph.replay for name, graph in graphs.items()}, repeats=1)
    return {name: total / repeats for name, total in times.items()}


def kept_mib(forward: Callable[[], Tensor]) -> float:
    """What a forward pass leaves allocated, beside its inputs and its output."""
    before = torch.cuda.memory_allocated()
    y = forward()
    return (torch.cuda.memory_allocated() - before - y.nbytes) / 2**20


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").div(16).requires_grad_()


def random_ids(sizes: Sizes, tokens: int) -> Tensor:
    return torch.rand(tokens, sizes.experts, device="cuda").topk(TOP_K).indices


def qwen_config(sizes: Sizes, **options: object) -> object:
    import transformers

    return transformers.Qwen3MoeConfig(
        hidden_size=sizes.hidden,
        moe_intermediate_size=sizes.inner,
        num_experts=sizes.experts,
        num_experts_per_tok=TOP_K,
        **options,
    )


def contenders(sizes: Sizes, tokens: int) -> dict[str, Contender]:
    _, experts, hidden, inner = sizes
    weights = {
        "gate_up": random(experts, 2 * inner, hidden),
        "down": random(experts, hidden, inner),
    }
    owner = ExpertParallel(weights, swiglu, Balancer(range(experts), 1).cuda())
    gate_up, down = owner.weights.gate_up, owner.weights.down
    x, ids, gates = batch = random(tokens, hidden), random_ids(sizes, tokens), random(tokens, TOP_K)
    inputs = [x, gates, gate_up, down]
    rows, ends = random(tokens * TOP_K, hidden), Layout.of(ids, experts).ends

    def alone() -> Tensor:
        left, right = grouped_mm(rows, gate_up.mT, offs=ends).chunk(2, 1)
        return grouped_mm(silu(left) * right, down.mT, offs=ends)

    layer = BalancedExperts(experts, swiglu)
    found = {
        "alone": Contender(alone, [rows, gate_up, down]),
        "BalancedExperts": Contender(
            partial(layer, *batch, {"gate_up": gate_up, "down": down}), inputs
        ),
        "ExpertParallel": Contender(partial(owner, *batch), inputs),
    }
    if find_spec("transformers"):
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

        with torch.device("meta"):
            module = Qwen3MoeExperts(qwen_config(sizes, experts_implementation="grouped_mm"))
        module.gate_up_proj, module.down_proj = gate_up, down
        found["transformers"] = Contender(partial(module, *batch), inputs)
    if find_spec("liger_kernel"):
        os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")  # it would take many minutes
        from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

        forward = partial(LigerFusedMoEFunction.apply, x, gate_up, down, ids.int(), gates)
        found["Liger"] = Contender(forward, inputs)
    return found


def layer_rows(sizes: Sizes, tokens: int, names: list[str]) -> Iterator[list[object]]:
    found = contenders(sizes, tokens)
    forwards = {name: one.forward for name, one in found.items()}
    repeats = 5 if tokens * sizes.hidden > 2**22 else 20
    measures = {}
    with torch.no_grad():
        capturable = {name: call for name, call in forwards.items() if name != "Liger"}
        measures["forward in a graph"] = graph_us(capturable, repeats)
        measures["eager forward"] = wall_us(forwards, repeats)
    both = {name: one.with_backward() for name, one in found.items()}
    measures["with backward"] = wall_us(both, repeats)
    if tokens == max(TOKENS):
        measures["MiB kept for backward"] = {name: kept_mib(f) for name, f in forwards.items()}
    for measure, figures in measures.items():
        cells = (f"{figures[name]:,.0f}" if name in figures else None for name in names)
        yield [sizes.name, f"{tokens:,}", measure, *cells]


@torch.no_grad()
def kernel_row(sizes: Sizes, tokens: int) -> list[object]:
    """Each kernel of a forward pass by itself. Bandwidths count bytes read and written."""
    _, experts, hidden, inner = sizes
    x, ids, picks = random(tokens, hidden), random_ids(sizes, tokens), tokens * TOP_K
    layout, gates = Layout.of(ids, experts), random(tokens, TOP_K)
    rows, projected = random(picks, hidden), random(picks, 2 * inner)
    activate = partial(torch.ops.lplb._activate_rows, projected, gates.view(-1, 1), layout.ends)
    first = partial(grouped_mm, rows, random(experts, 2 * inner, hidden).mT, offs=layout.ends)
    second = partial(grouped_mm, activate(), random(experts, hidden, inner).mT, offs=layout.ends)
    steps = [
        partial(Layout.of, ids, experts),
        partial(layout.scatter, x, picks),
        lambda: (first(), second()),
        activate,
        partial(layout.combine, rows, gates),
    ]
    times = [device_us(step, calls=10) for step in steps]
    copy_rate = 2 * rows.nbytes / device_us(partial(torch.empty_like(rows).copy_, rows), calls=10)
    shares = (f"{(rows.nbytes + x.nbytes) / times[step] / copy_rate:.0%}" for step in (1, 4))
    return [sizes.name, f"{tokens:,}", *times, *(shares if tokens == max(TOKENS) else [None] * 2)]


def whole_model_rows() -> Iterator[list[object]]:
    import transformers

    config = qwen_config(MODELS[0], num_hidden_layers=8, vocab_size=32_000)
    with torch.device("cuda"):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    models = {
        "plain": plain,
        "ours": lplb_ext.transformers.balance(copy.deepcopy(plain), redundant=0),
    }
    prompts, batch = (torch.randint(32_000, shape, device="cuda") for shape in [(8, 32), (4, 1024)])

    def generate(model: torch.nn.Module) -> None:
        model.eval().generate(prompts, max_new_tokens=16, min_new_tokens=16, do_sample=False)

    def train(model: torch.nn.Module) -> None:
        model.train().zero_grad()
        model(batch, labels=batch).loss.backward()

    jobs = {"16 new tokens for 8 prompts": generate, "forward and backward, 4,096 tokens": train}
    for job, run in jobs.items():
        times = wall_us({name: partial(run, model) for name, model in models.items()}, repeats=1)
        ratio = times["ours"] / times["plain"]
        yield [job, times["plain"] / 1000, times["ours"] / 1000, f"{ratio:.2f}"]


def move_row() -> list[object]:
    _, experts, hidden, inner = MODELS[1]
    weights = {
        "gate_up": random(experts, 2 * inner, hidden),
        "down": random(experts, hidden, inner),
    }
    layer = ExpertParallel(weights, swiglu, Balancer([*range(experts), 0], 1).cuda())
    layer.sync_gradients()
    (optimizer := torch.optim.AdamW(layer.parameters())).step()
    extra = scratch_bytes(partial(layer.move, [1, 0, *range(2, experts), 0], optimizer))
    return [2 * sum(weight[0].nbytes for weight in layer.parameters()) >> 20, extra >> 20]


def main() -> None:
    data_folder(__doc__)
    if not torch.cuda.is_available():
        return
    torch.manual_seed(0)
    names = list(contenders(MODELS[0], 1))
    cases = [(sizes, tokens) for sizes in MODELS for tokens in TOKENS]
    rows = (row for case in cases for row in layer_rows(*case, names))
    print_table(["experts", "tokens", "measure", *names], rows)
    steps = ["layout", "scatter", "two products", "activation", "combine"]
    bandwidths = [f"{step}'s share of a copy's bandwidth" for step in ("scatter", "combine")]
    print_table(["experts", "tokens", *steps, *bandwidths], (kernel_row(*case) for case in cases))
    if "transformers" in names:
        print_table(
            ["a whole model", "plain, ms", "after balance, ms", "ratio"], whole_model_rows()
        )
    print_table(["MiB of weights that move, each with Adam's state", "more MiB"], [move_row()])


if __name__ == "__main__":
    main()
