import os
import signal

import pandas as pd
import pytest
import ray
from conftest import STAND_IN

from perfmodel.core.kernel import Kernel
from perfmodel.core.problem import Problem
from perfmodel.sweep.cluster import ray_workers
from perfmodel.sweep.job import Job
from perfmodel.sweep.run import Options, run_sweep


@pytest.fixture
def cluster(nvcc, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    ray.init("local", num_cpus=1, num_gpus=3, include_dashboard=False, _node_ip_address="127.0.0.1")
    yield
    ray.shutdown()


def test_a_lost_workers_share_is_done_again(cluster, tmp_path):
    kernels = [Kernel("cublas"), Kernel("cutlass", 64, 64), Kernel("cutlass", 128, 64)]
    jobs = [Job(Problem(m, 64, 64), kernel) for m in range(1, 41) for kernel in kernels]
    workers = ray_workers("auto", ["--delay", "0.01"], STAND_IN)
    victim = workers[0].device()

    def kill_one_midway(stage, done, total):
        if stage == "measuring" and done >= 40 and "pid" in victim:
            os.kill(victim.pop("pid"), signal.SIGKILL)

    summary = run_sweep(jobs, tmp_path / "out.parquet", workers, Options(), kill_one_midway)
    for worker in workers:
        worker.close()
    rows = pd.read_parquet(tmp_path / "out.parquet")
    assert summary.statuses == {"ok": 120}
    assert len(rows) == len(rows.drop_duplicates(["m", "tile_m"])) == 120
    assert rows["board"].nunique() == 3
    assert victim["columns"]["board"] not in set(rows["board"].tail(30))
