"""Other processes. Groups of them talk over loopback alone, and may share one GPU."""

import functools
import importlib
import inspect
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[1]
_TEST_SECONDS = 400
_jobs = {}  # by size and device


def run_python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=600)


def output_of(*arguments):
    done = run_python(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def torchrun(monkeypatch, ranks, *arguments):
    """On the CPU."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    return output_of(*launcher, f"--nproc-per-node={ranks}", *arguments)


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


class Job:
    """Ranks that stay up between tests, since starting them takes longer than most tests."""

    def __init__(self, size, device):
        context = multiprocessing.get_context("spawn")
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = theirs, Path(self.folder.name), rank, size, device
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, test, arguments):
        """The first rank's traceback, or None. After a failure the other ranks may be stuck."""
        for pipe in self.pipes:
            pipe.send((test.__module__, test.__name__, arguments))
        waiting = list(self.pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, timeout=_TEST_SECONDS)
            if not ready:
                return f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    failure = "the process died"
                if failure:
                    return f"on rank {self.pipes.index(pipe)}: {failure}"
        return None

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(pipe, folder, rank, size, device):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(LOCAL_RANK="0" if device == "cuda" else str(rank))
    if device == "cpu":  # or the frameworks would take the GPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with world("nccl" if device == "cuda" else "gloo", folder, rank, size):
        while True:
            module, name, arguments = pipe.recv()
            try:
                getattr(importlib.import_module(module), name).__wrapped__(**arguments)
                dist.barrier()
            except BaseException:  # pytest's own failures are no Exception
                pipe.send(traceback.format_exc())
            else:
                pipe.send(None)


def on_ranks(*sizes):
    """Runs a test in each process of a job, for each size. It takes the `device` fixture.

    A test that fails ends its job, and the next test starts a new one.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(job_size, **arguments):
            key = job_size, arguments["device"]
            for other in [other for other in _jobs if other[1] != key[1]]:
                _jobs.pop(other).stop()
            if key not in _jobs:
                _jobs[key] = Job(*key)
            if failure := _jobs[key].run(test, arguments):
                _jobs.pop(key).stop()
                pytest.fail(failure, pytrace=False)

        names = "job_size", *inspect.signature(test).parameters
        kind = inspect.Parameter.KEYWORD_ONLY
        run.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        return pytest.mark.parametrize("job_size", sizes, ids=lambda size: f"{size}ranks")(run)

    return decorate
