"""Process groups that talk over loopback alone."""

import os
from contextlib import contextmanager
from datetime import timedelta
from unittest.mock import patch

import torch.distributed as dist


@contextmanager
def world(backend, folder, rank, size):
    with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"):
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timedelta(minutes=5)
        )
        try:
            yield dist.group.WORLD
        finally:
            dist.destroy_process_group()
