"""Time and memory of advice, prediction, training and the server. Name some, or get all."""

import http.client
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import perfmodel
from perfmodel import backends, resources
from perfmodel.advice.tables import kernel_table

CLIENTS, REQUESTS_PER_ROUND, ROUNDS = 32, 640, 4


def shapes(count: int) -> pd.DataFrame:
    sizes = np.exp(np.random.default_rng(0).uniform(1, 7.5, (count, 3))).astype(int) * 8
    return pd.DataFrame(sizes, columns=["m", "n", "k"])


def seconds(run: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - start


def peak_memory() -> str:
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB"


def advice() -> None:
    from benchmarks.peer import Peer

    model = perfmodel.load("h100")
    contestants: dict[str, Callable[..., object]] = {
        "nvMatmulHeuristics": Peer("h100", limited=False).picks,
        "nvMatmulHeuristics, limited to our kernels": Peer("h100", limited=True).picks,
        "advise": model.advise,
        "advise, and its rows": lambda *sizes: list(model.advise(*sizes)),
    }
    problems = shapes(1000).to_numpy().tolist()
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for start in range(0, len(problems), 50):  # In turns, so that a busy spell slows all alike.
        for name, run in contestants.items():
            times[name] += [seconds(run, *sizes) for sizes in problems[start : start + 50]]
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, median in medians.items():
        print(f"{name}: {median * 1e3:.2f} ms, {median / medians['nvMatmulHeuristics']:.1f}x")
    rows = perfmodel.read_table(resources.DATASETS / "h100" / "runtime.parquet")
    measured = rows[["m", "n", "k"]].drop_duplicates().to_numpy().tolist()
    pairs = [(model.advise(*s).kernels, model.advise(*s, top=999).kernels[:5]) for s in measured]
    first, five = (sum(a[:top] != b[:top] for a, b in pairs) for top in (1, 5))
    print(f"of {len(pairs)} shapes, shortlisting changes {first} first picks and {five} top fives")


def predict() -> None:
    model, pool = perfmodel.load("h100"), kernel_table(backends.get("cutlass").pool())
    for count in (100_000, 1_000_000):
        rows = shapes(count).join(
            pool.sample(count, replace=True, random_state=0, ignore_index=True)
        )
        print(f"predict, {count:,} rows: {seconds(model.predict, rows):.1f} s, {peak_memory()}")


def advise_table() -> None:
    took = seconds(perfmodel.load("h100").advise_table, shapes(100_000))
    print(f"advise, 100,000 shapes: {took:.0f} s, {peak_memory()}")


def train() -> None:
    """The copies only load the trainer. Shifted sizes make them count as new shapes."""
    rows = pd.concat(
        map(perfmodel.read_table, sorted((resources.DATASETS / "h100").glob("*.parquet")))
    )
    copies = pd.concat([rows.assign(m=rows["m"] + 16 * i) for i in range(10)])
    once, tenfold = seconds(perfmodel.train, rows), seconds(perfmodel.train, copies)
    print(f"train: {len(rows):,} rows {once:.0f} s, ten times as many {tenfold / once:.1f}x that")


def server() -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(problem: dict[str, int]) -> int:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        body = json.dumps({"gpu": "h100", **problem})
        connection.request("POST", "/advise", body, {"Content-Type": "application/json"})
        return connection.getresponse().status

    problems = shapes(REQUESTS_PER_ROUND * ROUNDS).to_dict("records")
    command = [sys.executable, "-m", "perfmodel", "serve", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr or () if "running on" in line)
            for i in range(ROUNDS):
                start = time.perf_counter()
                with ThreadPoolExecutor(CLIENTS) as clients:
                    statuses = list(clients.map(ask, problems[i::ROUNDS]))
                rate = len(statuses) / (time.perf_counter() - start)
                pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
                errors = sum(status != 200 for status in statuses)
                megabytes = pages * os.sysconf("SC_PAGE_SIZE") >> 20
                print(f"server: {rate:.0f} a second, {errors} errors, {megabytes} MiB")
        finally:
            process.terminate()


BENCHMARKS = {run.__name__: run for run in (advice, predict, advise_table, train, server)}

if __name__ == "__main__":
    names = sys.argv[1:] or list(BENCHMARKS)
    if len(names) == 1:
        BENCHMARKS[names[0]]()
    else:  # A process each, so that peak memory is each one's own.
        for name in names:
            subprocess.run([sys.executable, "-m", "benchmarks.speed", name], check=True)
