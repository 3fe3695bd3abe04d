"""Schemas of the peer transport's kernels. include/lplb/parallel/peers.h has their protocol.

They reach memory by address, which a compiler cannot follow. So they have no fakes, and run only
inside the ops of peer_ops.py.
"""

import torch

from lplb_ext._library import library

_SCHEMAS = [
    "_meet_peers(Tensor(a!) own, Tensor addresses, int rank, Tensor layer, int checksum,"
    " int timeout_ms) -> ()",
    "_plan_peer_rows(Tensor home, Tensor for_batch, Tensor received, Tensor addresses, int rank,"
    " int own_slots, int pool_size, int capacity) -> (Tensor, Tensor, Tensor)",
    "_lay_out_from(Tensor slots, Tensor starts) -> Tensor",
    "_scatter_to_peers(Tensor x, Tensor rows, Tensor(a!) own, Tensor addresses, Tensor? gates,"
    " Tensor? gate_addresses) -> ()",
    "_combine_from_peers(Tensor own, Tensor addresses, Tensor rows, Tensor? gates) -> Tensor",
    "_push_copies(Tensor weight, Tensor lent, Tensor addresses) -> ()",
    "_add_gradients_of_copies(Tensor(a!) gradient, Tensor lent, Tensor addresses) -> ()",
    "_copy_slots_in_use(Tensor(a!) target, Tensor source, Tensor ends) -> ()",
    "_copy_rows_in_use(Tensor(a!) target, Tensor home, Tensor home_ends, Tensor copies,"
    " Tensor copy_ends) -> ()",
]

for _schema in _SCHEMAS:
    library.impl(library.define(_schema), torch.library.fallthrough_kernel, "Autograd")

kernels = torch.ops.lplb
