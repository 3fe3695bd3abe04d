"""Other processes. Groups of them talk over loopback alone, and may share one GPU."""

import os
import subprocess
import sys
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

ROOT = Path(__file__).parents[1]


def run_python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=600)


def output_of(*arguments):
    done = run_python(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextmanager
def world(backend, folder, rank, size):
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_HOSTID": f"rank{rank}",  # NCCL refuses two ranks of one host on one GPU
        "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    }
    with patch.dict(os.environ, environment):
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timedelta(minutes=5)
        )
        yield dist.group.WORLD
        dist.destroy_process_group()  # after a failure, this could wait for ever
