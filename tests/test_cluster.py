"""Runs on a real Dask scheduler with two worker processes, all on loopback."""

import socket
import subprocess
import sys
import time
from unittest.mock import Mock

import pytest
from distributed import Client, KilledWorker

import noverec_nb as nr
from noverec_nb.core.messages import on_progress
from noverec_nb.experiment import execution


@pytest.fixture
def start(tmp_path):
    """`start(n)` gives a client of a new scheduler, and its `n` worker processes."""
    processes, clients, file = [], [], str(tmp_path / "scheduler.json")

    def dask(*arguments):
        common = [
            "--host",
            "127.0.0.1",
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
            "--scheduler-file",
            file,
        ]
        processes.append(
            subprocess.Popen([sys.executable, "-m", "dask", *arguments, *common], stderr=subprocess.DEVNULL)
        )

    def start(n):
        dask("scheduler", "--port", "0")
        for _ in range(n):
            dask("worker", "--nthreads", "1", "--no-nanny", "--local-directory", str(tmp_path))
        clients.append(Client(scheduler_file=file, timeout=60, set_as_default=False))
        if n:
            clients[-1].wait_for_workers(n, timeout=60)
        start.scheduler = processes[0]
        return clients[-1], processes[1:]

    yield start
    for client in clients:
        client.close()
    for process in processes:
        process.kill()
        process.wait()


def test_a_cluster_gives_the_local_result_even_if_a_worker_is_killed(start, shop, shop_run, shop_tuning):
    client, workers = start(2)
    assert nr.tune(*shop_tuning[1:], client=client) == shop_tuning[0]
    assert min(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 0

    def kill_midway(task, done, total):
        if (task, done) == ("Searching for discovery", 3):
            workers[0].kill()

    with on_progress(kill_midway):
        assert nr.run(*shop, client=client.scheduler.address) == shop_run
    assert len(client.nthreads()) == 1


def test_parts_give_the_local_lists_even_if_a_worker_is_killed(start, shop_tuning, tmp_path):
    client, workers = start(2)
    result, candidates, test, _ = shop_tuning
    (night := tmp_path / "night").mkdir()
    for number, rows in candidates.groupby(candidates["user_id"].factorize()[0] % 30):
        rows.to_parquet(night / f"{number}.parquet")
    reranker = result.reranker("rung-5")
    assert nr.evaluate(night, test, client=client).equals(nr.evaluate(night, test))

    def kill_midway(task, done, total):
        if (task, done) == ("Re-ranking", 2):
            workers[0].kill()

    with on_progress(kill_midway):
        nr.rerank_parts(reranker, night, tmp_path / "spread", client=client)
    nr.rerank_parts(reranker, night, tmp_path / "local")
    spread, local = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ["spread", "local"]
    )
    assert spread == local and len(local) == 31 and len(client.nthreads()) == 1


def test_a_job_that_times_out_ends_the_run(start):
    def job(shared, number):
        raise TimeoutError("the job's own")

    with execution.on_cluster(start(1)[0]), pytest.raises(TimeoutError, match="job's own"):
        execution.spread(job, None, [1], "Waiting")


def test_a_scheduler_without_workers_is_named(start, shop, monkeypatch):
    monkeypatch.setattr(execution, "WORKER_SECONDS", 0.5)
    with pytest.raises(nr.InputError, match="no worker"):
        nr.run(*shop, client=start(0)[0])


def test_an_unreachable_scheduler_is_named(shop):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Reserved, and not listening.
        with pytest.raises(nr.InputError, match="No Dask scheduler answers"):
            nr.run(*shop, client=f"tcp://127.0.0.1:{closed.getsockname()[1]}")


def test_a_lost_scheduler_gets_a_message(start):
    client, _ = start(1)
    with pytest.raises(nr.InputError, match="scheduler was lost"), execution.on_cluster(client):
        with on_progress(lambda *step: start.scheduler.kill()):
            execution.spread(lambda seconds, job: time.sleep(seconds * job), 3, [0, 1, 1], "Waiting")


def test_a_job_that_kills_every_worker_gets_a_message(monkeypatch):
    def killed(*arguments):
        raise KilledWorker("job", last_worker=None, allowed_failures=3)

    monkeypatch.setattr(execution, "_on_workers", killed)
    with execution.on_cluster(Mock(status="running")), pytest.raises(nr.InputError, match="killed every Dask worker"):
        execution.spread(pow, 2, [1], "Fitting")
