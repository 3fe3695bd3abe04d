"""The sizes on the command line."""

from argparse import Namespace

from lplb_ext.placement.cluster import Cluster, checked_cluster


def cluster_of(arguments: Namespace, experts: int, spare: int) -> tuple[Cluster, list[str]]:
    """And what the user should know about them."""
    ranks, nodes = arguments.ranks, arguments.nodes
    if spare < 0:
        raise ValueError(f"--redundant is {spare}, but cannot be negative")
    if ranks > 0 and (short := -(experts + spare) % ranks):
        raise ValueError(
            f"{experts} experts and {spare} spare slots cannot be shared equally among {ranks} "
            f"ranks; --redundant {spare + short} would fit"
        )
    cluster = checked_cluster(
        experts, experts + spare, arguments.groups, nodes, ranks, None, arguments.max_crossing
    )
    if cluster.nodes == nodes:
        return cluster, []
    return cluster, ["Copies may cross nodes, since --groups is not a multiple of --nodes."]
