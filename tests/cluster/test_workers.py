"""The dealing of jobs, on a real cluster of two nodes."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import ray

from latentprog import RayCluster
from latentprog.cluster.jobs import map_jobs
from tests.cluster.probe_work import Stillborn, Whereabouts

pytestmark = pytest.mark.usefixtures("nodes")


def run(work, method, jobs, cluster=None, groups=None, **options):
    options = {"most": len(jobs), "progress": False} | options
    with work.on_workers(cluster or RayCluster(), **options) as workers:
        return workers.map(method, jobs, "Testing", groups=groups)


def test_a_group_stays_on_one_worker_and_each_worker_starts_once(tmp_path):
    work, jobs = Whereabouts(tmp_path), {f"{task}{n}": 2 for n in range(3) for task in "abcd"}
    found = run(work, work.locate, jobs, groups={name: name[0] for name in jobs}, threads=2)
    assert list(found) == list(jobs)
    assert all(len({found[f"{task}{n}"] for n in range(3)}) == 1 for task in "abcd")
    assert len({node for node, _, _ in found.values()}) == 2
    assert (work.count("start"), work.count("stop")) == (2, 2)
    assert {gpus for _, _, gpus in found.values()} == {""}


@pytest.mark.parametrize(
    ("asked", "visible"), [(None, ["0", "0", "1", "1"]), (2, ["0,1", "0,1"]), (0, ["", ""])]
)
def test_workers_take_the_gpus_asked_for(tmp_path, asked, visible):
    work, jobs = Whereabouts(tmp_path), dict.fromkeys("abcdef", len(visible))
    found = run(work, work.locate, jobs, RayCluster(gpus_per_worker=asked), uses_gpu=True)
    assert sorted(gpus for _, _, gpus in set(found.values())) == visible


def test_a_killed_workers_jobs_run_again(tmp_path):
    work, jobs = Whereabouts(tmp_path), {str(n): n for n in range(1, 13)}
    groups = {name: str(n // 6) for name, n in jobs.items()}
    with pytest.warns(UserWarning, match="died while running.*'4'"):
        found = run(work, work.invert, jobs, groups=groups, threads=2)
    assert found == {name: 1 / n for name, n in jobs.items()}


def test_a_job_that_raises_and_one_that_kills_take_no_other_with_them(tmp_path):
    work, jobs = Whereabouts(tmp_path), {str(n): n for n in (0, 1, "deadly", 2, 3, 5)}
    with pytest.warns(UserWarning, match="died"), pytest.raises(Exception) as raised:
        run(work, work.invert, jobs, groups=dict.fromkeys(jobs, "task"), threads=3)
    (note,) = raised.value.__notes__
    assert "4 of 6 finished" in note
    assert "0: ZeroDivisionError" in note
    assert "deadly: RuntimeError: This job's worker died 3 times" in note
    assert {path.name for path in tmp_path.glob("done *")} == {f"done {n}" for n in (0, 1, 2, 3, 5)}


def test_an_error_keeps_its_type_and_the_workers_traceback(tmp_path):
    work = Whereabouts(tmp_path)
    with pytest.raises(ZeroDivisionError) as raised:
        run(work, work.invert, {"zero": 0})
    assert "return 1 / number" in str(raised.value.__cause__)
    with pytest.raises(Exception, match="the server said 503") as raised:
        run(work, work.invert, {"picky": "picky", "one": 1}, RayCluster(workers=1))
    assert "1 of 2 finished" in raised.value.__notes__[0]


def test_a_worker_that_cannot_start_is_not_tried_for_ever(tmp_path):
    work = Stillborn(tmp_path)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="3 times while it started"):
        run(work, work.invert, {"one": 1})


def test_a_folder_that_the_workers_do_not_share_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    work = Whereabouts(tmp_path)
    with pytest.raises(FileNotFoundError, match="does not share the folder"):
        run(work, work.invert, {"one": 1}, writes=[Path("/proc/self/cwd/private")])
    assert not list((tmp_path / "private").iterdir())
    assert not work.count("start")


def test_a_script_connects_by_itself_and_leaves_nothing_running(nodes, tmp_path):
    code = f"""
import pathlib, ray, latentprog as lp
from tests.cluster.test_workers import Whereabouts, run
work = Whereabouts(pathlib.Path({str(tmp_path)!r}))
print(run(work, work.invert, dict(half=2), lp.RayCluster(address={nodes.address!r})))
print(ray.is_initialized())
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert done.stdout == "{'half': 0.5}\nFalse\n", done.stderr


def test_the_cluster_listens_on_loopback_alone(tmp_path):
    work = Whereabouts(tmp_path)
    with work.on_workers(RayCluster(), most=2, progress=False) as workers:
        map_jobs(
            work.locate, {"a": 2, "b": 2}, description="", workers=workers.pool, progress=False
        )
        hosts = set()
        for process in (me := psutil.Process(os.getpid()), *me.children(recursive=True)):
            try:
                sockets = process.net_connections()
            except psutil.NoSuchProcess:
                continue
            hosts |= {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}


def test_a_lost_node_loses_no_job(nodes, tmp_path):
    extra = nodes.add_node(num_cpus=1, node_ip_address="127.0.0.1", object_store_memory=2**27)
    work = Whereabouts(tmp_path)

    def remove_when_busy():
        while work.count("busy") < 3:
            time.sleep(0.02)
        workers = [psutil.Process(int(path.name.split()[1])) for path in tmp_path.glob("busy *")]
        nodes.remove_node(extra, allow_graceful=False)
        while not psutil.wait_procs(workers, timeout=0.1)[0]:  # it outlives its node for a moment
            pass
        (tmp_path / "busy nobody").touch()

    threading.Thread(target=remove_when_busy, daemon=True).start()
    with pytest.warns(UserWarning, match="died"):
        found = run(work, work.locate, dict.fromkeys("abc", 4))
    alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    assert len(found) == 3
    assert extra.node_id not in {node for node, _, _ in found.values()} <= alive
