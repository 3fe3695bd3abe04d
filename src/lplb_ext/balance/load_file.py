"""Our own file of loads: what a model's balancers have recorded, or the ids of `lplb record`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from lplb_ext._output import check_output, replacing
from lplb_ext.balance.balancer import Balancer
from lplb_ext.balance.recording import Recording

VERSION = 1
VERSION_KEY, RECENT_KEY, TOTAL_KEY = "lplb_loads_format", "logical_count", "total_count"
IDS_KEY, EXPERTS_KEY = "topk_ids", "num_experts"  # in the place of the last two


def save_loads(model: nn.Module | Iterable[Balancer], path: str | os.PathLike[str]) -> None:
    """Writes an .npz file with a layer for each balancer, in the order of `model.modules()`.

    All members of a group have recorded the same, so one of them is enough.
    """
    check_path(path := Path(path), [])
    modules = _with_balancers(model) if isinstance(model, nn.Module) else model
    recordings = [recording_of(one) for one in modules if isinstance(one, Balancer)]
    if not recordings:
        raise ValueError("the model has no Balancer, but needs one")
    if len(sizes := {len(one.total) for one in recordings}) > 1:
        raise ValueError(f"the balancers have {sorted(sizes)} experts, but a file holds one number")
    # Zeros are no batch. They fill up the shorter layers, and stand for none at all.
    recent = [one.recent().cpu() for one in recordings]
    steps = pad_sequence([*recent, recent[0].new_zeros(1, *sizes)], padding_side="left")[:, :-1]
    totals = np.stack([one.total.cpu().numpy() for one in recordings])
    write(path, {RECENT_KEY: steps.numpy(), TOTAL_KEY: totals})


def _with_balancers(model: nn.Module) -> Iterator[object]:
    for module in model.modules():
        yield module
        yield vars(module).get("balancer")  # that of a `BalancedExperts` is no child module


def check_path(path: Path, inputs: Sequence[Path]) -> None:
    if path.suffix != ".npz":
        raise ValueError(f"{path}: needs to end in .npz")
    check_output(path, inputs)


def write(path: Path, arrays: dict[str, Any]) -> None:
    arrays = {VERSION_KEY: VERSION, **arrays}
    with replacing(path) as draft:
        np.savez_compressed(draft, **arrays)


def recording_of(balancer: Balancer) -> Recording:
    if balancer.recording is None:
        raise ValueError("a Balancer has recorded nothing: call its record() before the batches")
    return balancer.recording
