"""How every figure in docs/performance.md is taken and printed."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

Call = Callable[[], object]


def data_folder(description: str | None) -> Path | None:
    """Reads the command line, and prints what the figures will be of."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="a folder of real data; see docs/development.md")
    data = parser.parse_args().data
    if data and not (data / "moe").is_dir():
        parser.error(f"{data} has no folder moe")
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    loads = "real data" if data else "generated data"
    print(f"{gpu}, torch {torch.__version__}, {loads}. Times are in microseconds.")
    return data


def device_us(call: Call, calls: int = 50, replays: int = 9) -> float:
    """Median microseconds a call, over replays of one CUDA graph of `calls` calls in a row."""
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    graph.replay()
    times = []
    for _ in range(replays):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / calls)
    return statistics.median(times)


def host_us(call: Call, calls: int = 200, runs: int = 15) -> float:
    """Median microseconds that a call holds the host. A run is too short to fill CUDA's queue."""
    times = []
    for _ in range(runs):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times)


def scratch_bytes(call: Call) -> int:
    """The most GPU memory that a call holds beyond its result."""
    torch.cuda.reset_peak_memory_stats()
    _result = call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown."""

    def text(cell: object) -> str:
        return f"{cell:,.1f}" if isinstance(cell, float) else "" if cell is None else str(cell)

    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(text, row)) + " |", flush=True)
