"""`lplb place`."""

import json
from argparse import Namespace

import torch
from tqdm import tqdm

from lplb_ext.cli.cluster import cluster_of
from lplb_ext.cli.layouts import Reading
from lplb_ext.cli.output import check_output, replacing
from lplb_ext.cli.recordings import read_load
from lplb_ext.placement.rebalance import place

PLACEMENT_KEY = "physical_to_logical_map"


def run(arguments: Namespace) -> None:
    output = arguments.output
    check_output(output, [arguments.file])
    if output.suffix != ".json":
        raise ValueError(f"{output}: needs to end in .json, or SGLang does not read it as JSON")
    load = read_load(arguments.file, Reading(arguments.experts, arguments.layout))
    weight = load.totals
    cluster, notes = cluster_of(arguments, weight.shape[1], arguments.redundant)
    notes += load.notes
    if not weight.any():
        notes.append(f"{arguments.file} holds no load, so all experts count as equally hot.")
    layers = tqdm(weight.split(1), unit="layer", delay=2, leave=False)
    phy2log = torch.cat([place(layer, cluster) for layer in layers])
    with replacing(output) as draft:
        # SGLang passes every key on as an argument, so there can be no other.
        draft.write_text(json.dumps({PLACEMENT_KEY: phy2log.tolist()}) + "\n")
    print(f"Wrote {len(phy2log)} layers of {cluster.slots} slots to {output}", *notes, sep="\n")
