import numpy as np
import pytest

import latentprog as lp
from latentprog.trajectories import E0_STEP, ProgramVersion, TestResults


def two_runs():
    return lp.TrajectoryDataset(lp.Trajectory(name, n_steps=3) for name in "ab")


def test_a_quantity_survives_saving_and_replacing(tmp_path):
    runs = two_runs().with_quantity("failing", {"a": [3, None, 0.1], "b": 7})
    runs.with_labels("solved", lambda run: 1).save(tmp_path / "runs.jsonl")
    a, b = lp.TrajectoryDataset.load(tmp_path / "runs.jsonl")
    np.testing.assert_array_equal(a.replace(model="m").labels("failing"), [3, np.nan, 0.1])
    assert b.labels("failing").tolist() == [7, 7, 7]
    assert (a.quantities, set(a.properties)) == (("failing",), {"failing", "solved"})
    assert runs.summary()["failing"].item() == pytest.approx(24.1 / 5)
    assert not runs.with_labels("failing", lambda run: 0).quantities


@pytest.mark.parametrize("values", [[1, np.inf, 2], ["few", 1, 2], [1, 2]])
def test_bad_values_name_their_run(values):
    with pytest.raises(ValueError, match="'failing' of run 'a'"):
        two_runs().with_quantity("failing", {"a": values})


def test_the_share_of_passing_tests_counts_a_vanished_test_as_failed():
    versions = [
        ProgramVersion(E0_STEP, tests=TestResults(("a",), ("b", "c", "d"), ("skipped",))),
        ProgramVersion(0, tests=TestResults(("a", "b", "c"), (), ("skipped",))),
        ProgramVersion(1, error="timed out"),
    ]
    run = lp.Trajectory("run", n_steps=3, versions=versions)
    np.testing.assert_array_equal(run.labels("passing_share"), [0.25, 0.75, np.nan])
    assert "passing_share" not in run.properties
