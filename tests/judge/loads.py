"""Expert loads with placements: DeepSeek-V3's from a folder of real data, or generated ones."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lplb_ext import rebalance_experts

HISTORY = "prefill_in4096"  # the run that the stored placements were made from
CURRENT = "decode_in2000out100"  # the run that they then meet
RUNS = [HISTORY, CURRENT, "prefill_in1024", "decode_in1000out1000"]
SETUPS = [(8, 16), (16, 16), (16, 32), (32, 32), (32, 64), (64, 64), (144, 32)]  # ranks, spare
LAYERS, EXPERTS, TOP_K = 58, 256, 8
TIMED_LAYER = 30


class Case(NamedTuple):
    phy2log: np.ndarray  # (slots,)
    ranks: int
    counts: np.ndarray  # (experts,) picks over all ranks

    @property
    def rank_of_slot(self):
        return np.arange(len(self.phy2log)) // (len(self.phy2log) // self.ranks)

    def imbalance(self, peak):
        return peak * self.ranks / self.counts.sum()


def run_counts(data: Path, name: str):
    """Picks per expert in one DeepSeek-V3 run, (58, 256). The three dense layers are dropped."""
    path = data / "moe" / f"dsv3_{name}.json"
    return np.array(json.loads(path.read_text())["logical_count"])[3:]


def draw(weights, picks, seed):
    """One batch's counts."""
    return np.random.default_rng(seed).multinomial(picks, weights / weights.sum())


def greedy_placement(weights, ranks, spare):
    """Copies for the hottest experts; then each copy, heaviest first, on the lightest rank."""
    copies = np.ones(len(weights), int)
    for _ in range(spare):
        copies[np.argmax(weights / copies)] += 1
    experts = np.repeat(np.arange(len(weights)), copies)
    held, load = [[] for _ in range(ranks)], np.zeros(ranks)
    for expert in sorted(experts, key=lambda e: -weights[e] / copies[e]):
        rank = np.argmin(load)
        held[rank].append(expert)
        load[rank] += weights[expert] / copies[expert]
        if len(held[rank]) == len(experts) // ranks:
            load[rank] = np.inf
    return np.ravel(held)


def ring(ranks, seed, tokens_per_rank=512):
    """Each rank shares an expert with either neighbour: the longest paths that a plan can need."""
    own = ranks + np.arange(ranks)
    phy2log = np.stack([np.arange(ranks), np.roll(np.arange(ranks), -1), own], axis=1).ravel()
    weights = np.random.default_rng(seed).lognormal(sigma=0.5, size=2 * ranks)
    weights[:ranks] *= 10
    return Case(phy2log, ranks, draw(weights, ranks * tokens_per_rank * TOP_K, seed))


def chain(ranks, slope):
    """An open ring whose load rises along it, so that picks must travel its whole length."""
    own = ranks + np.arange(ranks)
    phy2log = np.stack([np.arange(ranks), np.append(np.arange(1, ranks), -1), own], axis=1).ravel()
    counts = np.append(np.full(ranks, 100_000), 1000 + np.linspace(0, slope, ranks).astype(int))
    return Case(phy2log, ranks, counts)


def deal(case: Case, seed, picks_per_rank=None):
    """The case's picks in random order, as each rank's ids; by default equally many."""
    ids = np.random.default_rng(seed).permutation(
        np.repeat(np.arange(len(case.counts)), case.counts)
    )
    if picks_per_rank is None:
        return np.array_split(ids, case.ranks)
    return np.split(ids, np.cumsum(picks_per_rank)[:-1])


def run_pair(data: Path | None):
    """The load that placements are made from, and the one that they meet; each (58, 256)."""
    if data:
        return run_counts(data, HISTORY), run_counts(data, CURRENT)
    rng = np.random.default_rng(0)
    history = rng.lognormal(sigma=0.5, size=(LAYERS, EXPERTS))
    return history, history * rng.lognormal(sigma=0.3, size=history.shape)


@cache
def _layers(data, ranks, spare):
    history, current = run_pair(data)
    if data:
        placements = np.load(data / "moe" / "eplb_placements.npz")[f"ep{ranks}_r{spare}"]
        return placements.astype(np.int64), current
    return [greedy_placement(weights, ranks, spare) for weights in history], current


def cases(data: Path | None, ranks, spare, tokens_per_rank=512):
    """One case a layer: a placement made from one load meets a batch drawn from another."""
    picks = ranks * tokens_per_rank * TOP_K
    return [
        Case(placement, ranks, draw(weights, picks, seed=layer))
        for layer, (placement, weights) in enumerate(zip(*_layers(data, ranks, spare), strict=True))
    ]


@cache
def _our_placement(data, ranks, spare):
    history = torch.tensor(run_pair(data)[0])
    return rebalance_experts(history, EXPERTS + spare, None, 1, ranks)[0].numpy()


def on_our_placement(data: Path | None, ranks, spare, tokens_per_rank=512):
    """The batches of `cases`, on what `rebalance_experts` makes of the same history."""
    picks, loads = ranks * tokens_per_rank * TOP_K, run_pair(data)[1]
    return [
        Case(placement, ranks, draw(loads[layer], picks, seed=layer))
        for layer, placement in enumerate(_our_placement(data, ranks, spare))
    ]


def with_empty_slots(counts, ranks, spare):
    """The experts in order, and then `spare` empty slots on each rank."""
    home = np.arange(len(counts)).reshape(ranks, -1)
    return Case(np.pad(home, [(0, 0), (0, spare)], constant_values=-1).ravel(), ranks, counts)


def unplaced_layers(data: Path | None, ranks, spare):
    """One batch of 4,096 tokens a rank for each layer, `with_empty_slots`."""
    loads = enumerate(run_pair(data)[1])
    return [with_empty_slots(draw(w, ranks * 4096 * TOP_K, i), ranks, spare) for i, w in loads]


def trace(data: Path, task):
    """(layers, tokens, 6): the router's real output on one of ESFT's tasks, in order."""
    return np.load(data / "moe" / f"esft_{task}_topk_ids.npz")["topk_ids"]


def trace_batches(data: Path, task):
    """Batches of 2,048 tokens from an ESFT trace: four for each layer, of 64 experts."""
    layers = trace(data, task)
    return [np.bincount(b, minlength=64) for layer in layers for b in layer[:8192].reshape(4, -1)]


def trace_totals(data: Path, task):
    """(layers, 64)."""
    return np.array([np.bincount(layer.ravel(), minlength=64) for layer in trace(data, task)])


def drifting(first, steps, memory, seed=0):
    """Loads from `first` on, (layers, experts). `memory` is their logarithms' correlation."""
    rng = np.random.default_rng(seed)
    logs = np.log(np.maximum(first / first.mean(1, keepdims=True), 0.02))
    logs -= logs.mean(1, keepdims=True)
    spread = logs.std(1, keepdims=True)
    loads = []
    for _ in range(steps):
        loads.append(np.exp(logs))
        logs = memory * logs + (1 - memory**2) ** 0.5 * spread * rng.normal(size=logs.shape)
    return loads


def recorded_counts(data: Path, name: str):
    """Picks per expert in a dump of SGLang's recorder, (61, 256)."""
    dump = torch.load(data / "moe" / f"{name}.pt", map_location="cpu", weights_only=True)
    return dump["logical_count"].numpy().astype(np.int64)
