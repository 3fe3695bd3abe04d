"""The least possible peak in whole picks, by SciPy's integer maximum flow."""

import bisect

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow

from tests.judge.loads import Case


def can_meet(case: Case, peak):
    """Whether the picks can be split so that no rank gets more than `peak`."""
    experts = len(case.counts)
    source, sink = experts + case.ranks, experts + case.ranks + 1
    used = case.phy2log >= 0
    held, holders = np.unique([case.phy2log[used], case.rank_of_slot[used]], axis=1)
    tails = np.concatenate([np.full(experts, source), held, experts + np.arange(case.ranks)])
    heads = np.concatenate([np.arange(experts), experts + holders, np.full(case.ranks, sink)])
    capacity = np.concatenate([case.counts, case.counts[held], np.full(case.ranks, peak)])
    graph = csr_array((capacity.astype(np.int32), (tails, heads)), shape=(sink + 1, sink + 1))
    return maximum_flow(graph, source, sink).flow_value == case.counts.sum()


def best_integer_peak(case: Case):
    peaks = range(int(case.counts.sum()) + 1)
    return bisect.bisect_left(peaks, True, key=lambda peak: can_meet(case, peak))
