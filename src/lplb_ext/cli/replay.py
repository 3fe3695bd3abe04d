"""`lplb replay`: what each way of balancing would leave of a recorded load's imbalance."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from lplb_ext._checks import check_int
from lplb_ext.balance.checks import checked_placement
from lplb_ext.balance.imbalance import barrier_imbalance, even_imbalance, exact_imbalance
from lplb_ext.cli.files import check_output, read_array
from lplb_ext.cli.loads import MAX_PICKS, Load, cluster_of, read_load
from lplb_ext.cli.place import PLACEMENT_KEY
from lplb_ext.cli.report import Report, check_can_plot
from lplb_ext.placement.rebalance import Cluster, place, place_like_eplb

_BATCHES_AT_ONCE = 64  # each has its own dense LP


def run(arguments: Namespace) -> None:
    if arguments.plot:
        check_output(arguments.plot, [arguments.file, arguments.history, arguments.placement])
        check_can_plot(arguments.plot)
    report = _replay(arguments)
    print(report.as_json() if arguments.json else report.as_text())
    if arguments.plot and report.layers:
        report.plot(arguments.plot)


def _replay(arguments: Namespace) -> Report:
    load = read_load(arguments.file, arguments.experts)
    totals = load.totals()
    cluster, notes = cluster_of(arguments, totals.shape[1])
    tokens = _tokens_in_a_batch(arguments, load)
    report = Report(arguments.file.name, cluster, totals.shape[1], bool(arguments.placement), notes)
    if not totals.any():
        notes.append(f"{arguments.file} holds no load: every count is zero.")
        return report

    history = _read_history(arguments.history, totals) if arguments.history else totals
    theirs = _read_placement(arguments.placement, totals, cluster) if arguments.placement else None
    theirs_is_from_load = theirs is not None
    for layer in tqdm(totals.any(1).nonzero()[:, 0].tolist(), unit="layer", delay=2, leave=False):
        row = slice(layer, layer + 1)
        ours = place(history[row], cluster)
        base = place_like_eplb(history[row], cluster) if theirs is None else theirs[row]
        theirs_is_from_load = theirs_is_from_load and _is_made_from(base, totals[row], cluster)
        batches = load.batches(layer, tokens, arguments.top_k)
        if len(batches):
            parts = batches[None].split(_BATCHES_AT_ONCE, dim=1)
            report.add(layer, torch.cat([_imbalances(base, ours, cluster, p) for p in parts], 1))

    if torch.equal(history, totals):
        subject = "Both placements were" if theirs is None else "The lplb-ext placement was"
        notes.append(
            f"{subject} made from the very load that is replayed, so the figures are too good. "
            "Give --history with a recording of another run."
        )
    if theirs_is_from_load:
        notes.append("Your placement was made from the very load that is replayed.")
    return report


def _imbalances(base: Tensor, ours: Tensor, cluster: Cluster, counts: Tensor) -> Tensor:
    """(methods, batches), in the order of the report's methods."""
    methods = (
        (even_imbalance, base),
        (barrier_imbalance, base),
        (exact_imbalance, base),
        (exact_imbalance, ours),
    )
    return torch.cat([method(phy2log, cluster.ranks, counts) for method, phy2log in methods])


def _is_made_from(phy2log: Tensor, weight: Tensor, cluster: Cluster) -> bool:
    def by_rank(placement: Tensor) -> Tensor:
        return placement.view(cluster.ranks, -1).sort().values

    methods = place, place_like_eplb
    return any(torch.equal(by_rank(phy2log), by_rank(m(weight, cluster))) for m in methods)


def _tokens_in_a_batch(arguments: Namespace, load: Load) -> int | None:
    if arguments.tokens is None:
        return None
    check_int("--top-k", arguments.top_k, 1, 2048)
    most = MAX_PICKS // arguments.top_k if load.topk_ids is None else load.topk_ids.shape[1]
    check_int(
        f"--tokens, for this file on {arguments.ranks} ranks,",
        arguments.tokens,
        1,
        most // arguments.ranks,
    )
    return int(arguments.tokens * arguments.ranks)


def _read_history(path: Path, totals: Tensor) -> Tensor:
    history = read_load(path, totals.shape[1]).totals()
    if not history.any():
        raise ValueError(f"{path}: holds no load, so nothing can be placed from it")
    return _by_layer(path, history, totals)


def _read_placement(path: Path, totals: Tensor, cluster: Cluster) -> Tensor:
    rows = np.atleast_2d(read_array(path, [PLACEMENT_KEY, "phy2log"])[1])
    if rows.ndim != 2 or rows.dtype.kind == "f" or rows.shape[1] != cluster.slots:
        raise ValueError(
            f"{path}: holds {rows.dtype} of shape {rows.shape}, but needs integers of shape "
            f"(layers, {cluster.slots}), for {totals.shape[1]} experts and --redundant"
        )
    phy2log = _by_layer(path, torch.from_numpy(rows.astype(np.int64)), totals)
    for layer in totals.any(1).nonzero()[:, 0].tolist():
        try:
            checked_placement(phy2log[layer], cluster.ranks, totals.shape[1])
        except ValueError as error:
            raise ValueError(f"{path}: in layer {layer}, {error}") from error
    return phy2log


def _by_layer(path: Path, rows: Tensor, totals: Tensor) -> Tensor:
    """A row for each layer of `totals`. `rows` may leave out the layers that have no load."""
    if len(rows) == len(totals):
        return rows
    loaded = totals.any(1)
    if len(rows) != loaded.sum():
        raise ValueError(
            f"{path}: has {len(rows)} layers, but the load has {len(totals)}, "
            f"of which {int(loaded.sum())} are not empty"
        )
    return rows.new_zeros(len(totals), rows.shape[1]).index_put_((loaded,), rows)
