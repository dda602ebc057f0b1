"""The controlled horizon, in worlds where the truth is known."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import latentprog as lp
from latentprog.horizon import controlled, observer
from latentprog.trajectories import Message, ProgramVersion, TestResults
from tests.horizon.planted import cell, flat, row_table, sweep
from tests.horizon.test_known_faults import relabelled
from tests.horizon.worlds import CONFOUNDS, WORLDS, world

SMALL = {"tasks": 90, "rollouts": 6, "steps": 10, "words": 8, "noise": 0.5}
QUICK = {"k_max": 2, "folds": 2, "baselines": False}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Every confound, and one step of look-ahead."""
    return world(tmp_path_factory.mktemp("mixed") / "store", CONFOUNDS, 1, **SMALL)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("output", "output"),
        ("reply", "reply"),
        ("trait", "constant trait"),
        ("mix", "timed|observer"),
    ],
)
def test_a_confound_fools_the_matched_horizon_and_is_named(tmp_path, name, cause):
    result = sweep(*world(tmp_path / "store", WORLDS[name], **SMALL), **QUICK)
    horizon = result.horizon("solved")
    assert (horizon.matched, horizon.controlled) == (2, 0)
    assert pd.Series([horizon.explained_by]).str.contains(cause).all()
    assert "No look-ahead beyond" in flat(result)


@pytest.mark.parametrize("hint", ["a rare word", "the size of a number"])
def test_an_echo_that_the_commonest_terms_miss_is_no_look_ahead(tmp_path, hint):
    generator = np.random.default_rng(0)
    store, runs, t = lp.ActivationStore.create(tmp_path / "store"), [], np.arange(8)
    for number in range(600):
        solved_at = generator.geometric(0.1)
        if hint == "a rare word":
            echoed = generator.random(8) < np.where(t + 1 == solved_at, 0.6, 0.01)
            hints = np.where(echoed, "almost", "")
        else:
            failing = generator.integers(1, np.where(t + 1 == solved_at, 200, 900))
            echoed, hints = failing / 300, [f"{count} failed" for count in failing]
        rows = generator.normal(3.0 * echoed, 0.3)[1:, None]
        store.add(f"r{number}", {1: rows}, steps=t[1:])
        messages = []
        for said in np.roll(hints, -1):
            filler = " ".join(f"w{word}" for word in generator.integers(1200, size=200))
            messages += [Message("assistant", "edit"), Message("tool", f"{filler} {said}")]
        labels = {"solved": t >= solved_at}
        runs.append(
            lp.Trajectory(f"r{number}", task_id=number // 6, messages=messages, labels=labels)
        )
    horizon = sweep(store, runs, 1, folds=2, baselines=False).horizon("solved")
    assert (horizon.matched, horizon.controlled) == (1, 0)
    assert "last output" in horizon.explained_by


def test_the_writer_is_matched_on_by_default(tmp_path):
    store, runs = world(tmp_path / "store", ["writer"], **SMALL)
    horizon = sweep(store, runs, **QUICK).horizon("solved")
    assert (horizon.matched, horizon.controlled) == (0, 0) and "writer" in horizon.explained_by
    assert sweep(store, runs, match_on=[], **QUICK).horizon("solved").matched == 2
    tagged = [run.replace(model=None, metadata={"agent": [run.model]}) for run in runs]
    assert sweep(store, tagged, match_on="agent", **QUICK).horizon("solved").matched == 0
    with pytest.raises(ValueError, match=r"match_on.*'agnet'.*'agent'"):
        sweep(store, tagged, match_on=["agnet"], **QUICK)


def test_matching_that_leaves_no_pair_gives_the_counts(study, tmp_path):
    store, runs = study
    lp.HorizonSweep(1).run(store, runs, checkpoints=tmp_path)
    own_writers = [run.replace(model=run.id[-1]) for run in runs]
    result = lp.HorizonSweep(1).run(store, own_writers, checkpoints=tmp_path)
    horizon = result.horizon("solved")
    assert (horizon.controlled, horizon.matched, horizon.pooled) == (None, None, 1)
    assert "360 runs form 360 groups of one run each" in horizon.reason
    assert "match_on=[]" in flat(result)


def test_look_ahead_is_found_on_top_of_every_confound(mixed):
    horizon = sweep(*mixed, **QUICK).horizon("solved")
    assert (horizon.matched, horizon.controlled, horizon.controlled_is_lower_bound) == (2, 1, False)
    assert horizon.explained_by.startswith("At k=2")
    assert 0 < horizon.largest_gain < 0.2 and horizon.tasks_to_halve == 360


@pytest.mark.parametrize("analysis", ["controlled", "news"])
def test_the_probes_auc_equals_counting_pairs_of_steps_by_hand(study, result, analysis):
    x, rows = row_table(*study)
    rows["score"] = result.probe("solved", 2, matched=True).decision_function(x)
    rows["id"] = [run.id for run in rows.run]
    steps = rows[rows.task.isin(result.split[0].test)].groupby(["id", "task", "t"], as_index=False)
    steps = steps[["score", "label"]].mean()
    by_run = steps.groupby("id")
    steps["next"], steps["y"] = by_run.label.shift(-1), by_run.label.shift(-2)
    if analysis == "news":
        steps["score"] -= by_run.score.transform(lambda own: own.expanding().mean().shift())
    steps = steps[(steps.label == 0) & (steps.next == 0)].dropna()
    pairs = steps[steps.y == 1].merge(steps[steps.y == 0], on=["task", "t"])
    found = cell(result, analysis, 2)
    assert found.auc == pytest.approx((pairs.score_x > pairs.score_y).mean())
    assert found.tasks == pairs.task.nunique()
    both, alone = (cell(result, analysis, 2, p).auc for p in ("observer and probe", "observer"))
    assert found.gain == pytest.approx(both - alone)


def test_test_labels_change_no_weight_of_a_member_or_of_a_combination(mixed, monkeypatch):
    store, runs = mixed
    runs = [run.with_labels("resolved", run.labels("solved")[-1]) for run in runs]
    fitted, fit = [], observer.MemberFitter._weights
    monkeypatch.setattr(
        observer.MemberFitter, "_weights", lambda *given: fitted.append(fit(*given)) or fitted[-1]
    )
    before = sweep(store, runs, 2, baselines=False)
    tested = before.split[0].test
    changed = [
        run.with_labels("resolved", np.arange(run.n_steps) % 2) if run.task_id in tested else run
        for run in relabelled(runs, tested, lambda labels: np.roll(labels, 3))
    ]
    after = sweep(store, changed, 2, baselines=False)
    assert cell(after, "controlled", 1).auc != cell(before, "controlled", 1).auc
    assert len(before.observer_weights) > 50 and len(fitted) == 2 * len(observer.MEMBERS)
    pd.testing.assert_frame_equal(after.observer_weights, before.observer_weights, check_exact=True)
    fitted = [found for found in fitted if found]  # These runs have no log-probabilities.
    for old, new in zip(fitted[:5], fitted[5:], strict=True):
        assert old[0].equal(new[0])


@pytest.mark.parametrize("known", ["another property", "failing tests"])
def test_a_state_that_knows_only_the_present_program_has_no_look_ahead(tmp_path, known):
    generator = np.random.default_rng(0)
    store, runs, t = lp.ActivationStore.create(tmp_path / "store"), [], np.arange(8)
    for number in range(400):
        solved_at = generator.geometric(0.2)
        is_close = (t + 1 == solved_at) ^ (generator.random(8) < 0.15)
        store.add(f"r{number}", {1: generator.normal(3 * is_close[:, None])}, steps=t)
        run = lp.Trajectory.from_labels(
            f"r{number}", task_id=number // 5, labels={"solved": t >= solved_at}
        )
        if known == "another property":
            runs.append(run.with_labels("close", is_close))
        else:
            # The version that step s - 1 made is on disk in step s. e0 is neither better nor worse.
            tests = [TestResults(("p",), ("a", "b", "c")[: 3 - close]) for close in is_close]
            versions = [ProgramVersion(step - 1, tests=own) for step, own in enumerate(tests)]
            runs.append(run.replace(versions=versions[1:]))
    horizon = sweep(store, runs, 1, folds=2, properties=["solved"], baselines=False).horizon(
        "solved"
    )
    assert (horizon.matched, horizon.controlled) == (1, 0)
    assert "present program" in horizon.explained_by


def test_an_outcome_is_no_part_of_the_present_program(study, result):
    store, runs = study
    told = [run.with_labels("resolved", run.labels("solved")[4]) for run in runs]
    found = sweep(store, told, properties=["solved"])
    pd.testing.assert_frame_equal(found.observer_weights, result.observer_weights)


@pytest.mark.parametrize("seed", range(3))
def test_the_combination_is_logistic_regression_on_every_pair(seed):
    generator = np.random.default_rng(seed)
    signs, strata = generator.integers(-1, 2, 200), generator.integers(30, size=200)
    positive, negative = controlled._pairs(signs > 0, strata, np.flatnonzero(signs))
    expected = np.argwhere((signs[:, None] > 0) & (signs < 0) & (strata[:, None] == strata))
    assert sorted(zip(positive, negative, strict=True)) == list(map(tuple, expected))

    columns = generator.normal(size=(200, 3)) + signs[:, None] * [1, 0, -0.3]
    differences = columns[positive] - columns[negative]
    oracle = LogisticRegression(C=0.5 / controlled.PRIOR_PRECISION, fit_intercept=False, tol=1e-9)
    oracle.fit(np.vstack([differences, -differences]), np.repeat([1, 0], len(differences)))
    assert controlled._combine(differences, np.zeros(3), 1) == pytest.approx(
        oracle.coef_[0], abs=1e-5
    )


def test_reading_in_chunks_changes_nothing(mixed, monkeypatch):
    whole = sweep(*mixed, 1, baselines=False)
    monkeypatch.setattr("latentprog.horizon.timeline.CHUNK_STEPS", 150)
    chunked = sweep(*mixed, 1, baselines=False)
    pd.testing.assert_frame_equal(chunked.step_scores, whole.step_scores, atol=1e-5)
    pd.testing.assert_frame_equal(chunked.observer_weights, whole.observer_weights, atol=0.01)
    pd.testing.assert_frame_equal(
        chunked.compare(whole).to_frame(), whole.compare(whole).to_frame(), atol=0.02
    )
