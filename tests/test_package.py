"""The package as a whole, and the plumbing that all its parts share."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import latentprog as lp
from latentprog._bundles import load_bundle, pack_frame, save_bundle, unpack_frame
from latentprog._extras import needs_extra
from latentprog._files import StoredFormat, atomic_path, write_text
from latentprog.cluster.jobs import MAX_FAILURES_IN_A_ROW, map_jobs

EXTRAS = (
    "minisweagent",
    "tree_sitter",
    "swebench",
    "nnsight",
    "transformer_lens",
    "umap",
    "ray",
    "inspect_ai",
)


def python(code, cwd):
    done = subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_importing_is_silent_and_runs_need_no_torch(tmp_path):
    code = "import sys, latentprog; latentprog.data.demo_runs(); print('torch' in sys.modules)"
    assert python(code, tmp_path) == "False\n"
    assert not list(tmp_path.iterdir())


def test_the_core_imports_without_any_extra(tmp_path):
    core = "HorizonSweep ActivationRecorder LinearProbe Monitor steer EquivalenceStudy Task"
    code = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS}))
import latentprog as lp
print(all(callable(getattr(lp, name)) for name in {core.split()}))
"""
    assert python(code, tmp_path) == "True\n"


def test_every_public_name_loads():
    assert all(getattr(lp, name).__doc__ for name in lp.__all__)


def test_a_missing_extra_is_named():
    with pytest.raises(ModuleNotFoundError, match=r"\[umap\]"), needs_extra("umap"):
        import not_installed  # noqa: F401


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_text(path := tmp_path / "file", "old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as partial:
        partial.write_text("new")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_bundle_keeps_a_table_and_refuses_other_kinds_and_later_versions(tmp_path):
    frame = pd.DataFrame(
        {"a": ["x", None], "b": pd.array([1, None], "Int64"), "c": [np.nan, 1], "d": [True, False]}
    )
    save_bundle(path := tmp_path / "file", StoredFormat("table", 2), *pack_frame("t", frame))
    loaded = unpack_frame("t", *load_bundle(path, StoredFormat("table", 3)))
    pd.testing.assert_frame_equal(loaded, frame)
    with pytest.raises(ValueError, match="Upgrade latentprog"):
        load_bundle(path, StoredFormat("table", 1))
    with pytest.raises(ValueError, match="not a probe file"):
        load_bundle(path, StoredFormat("probe", 2))


@pytest.mark.parametrize("workers", [1, 3])
def test_one_bad_job_is_reported_after_the_others_finish(workers):
    done, jobs = [], {f"job {n}": n for n in (2, 0, 1)}
    options = {"description": "Dividing", "workers": workers, "progress": False}
    assert list(map_jobs(str, jobs, **options).values()) == ["2", "0", "1"]
    with pytest.raises(ZeroDivisionError, match=r"2 of 3 finished. Failed:\s+job 0"):
        map_jobs(lambda n: done.append(1 / n), jobs, **options)
    assert sorted(done) == [0.5, 1]


def test_failures_in_a_row_stop_the_rest():
    tried, jobs = [], {str(n): n for n in range(99)}
    with pytest.raises(ZeroDivisionError):
        map_jobs(lambda n: tried.append(n) or n / 0, jobs, description="Failing", progress=False)
    assert len(tried) == MAX_FAILURES_IN_A_ROW


@pytest.mark.parametrize(("other_group", "n_tried"), [(True, 31), (False, MAX_FAILURES_IN_A_ROW)])
def test_a_bad_group_stops_the_rest_only_if_no_other_is_left(other_group, n_tried):
    tried, jobs = [], {str(n): 0 for n in range(30)} | ({"good": 1} if other_group else {})
    groups = {name: str(n) for name, n in jobs.items()}
    with pytest.raises(ZeroDivisionError):
        map_jobs(lambda n: tried.append(n) or 1 / n, jobs, description="", groups=groups)
    assert len(tried) == n_tried
