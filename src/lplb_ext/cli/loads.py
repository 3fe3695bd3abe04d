"""A recorded load, and the batches that it stands for."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lplb_ext._checks import check_int
from lplb_ext.balance.checks import MAX_EXPERTS
from lplb_ext.cli.files import Array, read_array
from lplb_ext.placement.rebalance import Cluster, checked_cluster

MAX_PICKS = 2**30  # in a batch; the balancer counts in int32


@dataclass(frozen=True)
class Load:
    counts: Array  # (steps, layers, experts)
    topk_ids: Array | None = None  # (layers, tokens, k), if the file has them

    def totals(self) -> Tensor:
        """(layers, experts)."""
        return torch.from_numpy(self.counts.sum(0, dtype=np.float64))

    def batches(self, layer: int, tokens: int | None, top_k: int) -> Tensor:
        """The counts of one layer's batches of `tokens` tokens, without the empty ones."""
        if tokens and self.topk_ids is not None:
            ids = self.topk_ids[layer]
            whole = len(ids) // tokens * tokens
            counts = _count(ids[:whole].reshape(-1, tokens * ids.shape[1]), self.counts.shape[-1])
        else:
            counts = self.counts[:, layer]
        counts = counts[counts.any(1)].astype(np.float64)
        shares = counts / counts.sum(1, keepdims=True)
        if tokens and self.topk_ids is None:
            counts = np.random.default_rng(layer).multinomial(tokens * top_k, shares)
        elif (counts % 1).any() or (counts.sum(1) > MAX_PICKS).any():
            counts = np.rint(shares * MAX_PICKS)
        return torch.from_numpy(counts.astype(np.int64))


def read_load(path: Path, experts: int | None) -> Load:
    key, array = read_array(path, ["logical_count", "topk_ids"])
    try:
        return _from_ids(array, experts) if key == "topk_ids" else _from_counts(array, experts)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _from_counts(counts: Array, experts: int | None) -> Load:
    if not 1 <= counts.ndim <= 3:
        raise ValueError(
            f"logical_count has shape {counts.shape}, but needs (layers, experts) or "
            "(steps, layers, experts)"
        )
    check_int("the number of experts", counts.shape[-1], 1, MAX_EXPERTS)
    if experts not in (None, counts.shape[-1]):
        raise ValueError(f"has {counts.shape[-1]} experts, but needs {experts}")
    for cause, bad in (
        ("NaN", np.isnan),
        ("negative", lambda v: v < 0),
        ("too large", lambda v: v > np.float64(1e100)),
    ):
        if (where := bad(counts)).any():
            index = ", ".join(map(str, np.unravel_index(where.argmax(), counts.shape)))
            raise ValueError(f"logical_count[{index}] is {cause}")
    return Load(counts.reshape((1,) * (3 - counts.ndim) + counts.shape))


def _from_ids(ids: Array, experts: int | None) -> Load:
    if ids.ndim not in (2, 3) or ids.dtype.kind == "f":
        raise ValueError(
            f"topk_ids is {ids.dtype} of shape {ids.shape}, but needs integers of shape "
            "(tokens, k) or (layers, tokens, k)"
        )
    if ids.min() < -1:
        raise ValueError(f"topk_ids holds the negative id {ids.min()}; only -1 marks padding")
    needed = max(int(ids.max()) + 1, 1)
    experts = needed if experts is None else experts
    check_int("the number of experts", experts, 1, MAX_EXPERTS)
    if needed > experts:
        raise ValueError(f"topk_ids holds the id {needed - 1}, but there are {experts} experts")
    ids = ids.reshape(-1, *ids.shape[-2:])
    return Load(_count(ids.reshape(len(ids), -1), experts)[None], ids)


def _count(rows: Array, experts: int) -> Array:
    counts = [np.bincount(row[row >= 0].astype(np.int64), minlength=experts) for row in rows]
    return np.reshape(counts, (len(rows), experts))


def cluster_of(arguments: Namespace, experts: int) -> tuple[Cluster, list[str]]:
    """The sizes on the command line, and what the user should know about them."""
    ranks, spare, groups, nodes = (
        arguments.ranks,
        arguments.redundant,
        arguments.groups,
        arguments.nodes,
    )
    if spare < 0:
        raise ValueError(f"--redundant is {spare}, but cannot be negative")
    if ranks > 0 and (short := -(experts + spare) % ranks):
        raise ValueError(
            f"{experts} experts and {spare} spare slots cannot be shared equally among {ranks} "
            f"ranks; --redundant {spare + short} would fit"
        )
    cluster = checked_cluster(experts, experts + spare, groups, nodes, ranks, None)
    if cluster.nodes == nodes:
        return cluster, []
    return cluster, ["Copies may cross nodes, since --groups is not a multiple of --nodes."]
