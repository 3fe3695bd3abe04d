"""Reads the command line, and turns each failure into one line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from lplb_ext.cli import info, place, replay


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, OSError, MemoryError) as error:
        sys.exit("lplb: " + " ".join((str(error) or "out of memory").split()))
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lplb", description="Load balancing for MoE models.")
    commands = parser.add_subparsers(required=True, metavar="{info,replay,place}")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    command("info", "Print the versions, the GPU and whether the kernels load.").set_defaults(
        run=info.run
    )

    replayer = command("replay", "Show what balancing would gain on a recorded load.")
    replayer.set_defaults(run=replay.run)
    _add_load_and_cluster(replayer)
    add = replayer.add_argument
    add("--history", type=Path, metavar="FILE", help="the load to place from (default: FILE)")
    add("--placement", type=Path, metavar="FILE", help="yours (default: one by EPLB's method)")
    add(
        "--tokens",
        type=int,
        metavar="N",
        help="tokens a rank in a batch (default: each step of FILE is one batch)",
    )
    add(
        "--top-k",
        type=int,
        default=8,
        metavar="K",
        help="picks a token, for --tokens on a file of counts (default: 8)",
    )
    add("--plot", type=Path, metavar="OUT.png", help="draw the imbalance layer by layer")
    add("--json", action="store_true", help="print JSON, with every layer")

    placer = command("place", "Write a placement for SGLang's --init-expert-location.")
    placer.set_defaults(run=place.run)
    _add_load_and_cluster(placer)
    placer.add_argument("--output", type=Path, required=True, metavar="OUT.json")
    return parser


def _add_load_and_cluster(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        type=Path,
        metavar="FILE",
        help="logical_count in .pt, .json or .npy, or topk_ids in .npz",
    )
    add("--ranks", type=int, required=True, help="GPUs that share the experts")
    add("--redundant", type=int, required=True, help="spare slots in a layer, over all ranks")
    add("--groups", type=int, metavar="G", help="the router's expert groups, to keep inside nodes")
    add(
        "--nodes", type=int, default=1, metavar="N", help="nodes that the ranks are on (default: 1)"
    )
    add(
        "--experts",
        type=int,
        metavar="E",
        help="for topk_ids (default: the highest id is the last)",
    )
