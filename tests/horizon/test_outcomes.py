"""A label that is constant over a run, and two results side by side."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import latentprog as lp
from latentprog.trajectories import Message
from tests.horizon.planted import SIGNAL_LAYER, cell, flat, planted_study, sweep
from tests.plots.samples import draw, line

KNOWN_FROM, TOLD_FROM = 3, 6


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Layer 1 holds the task's ease. Layer 2 holds the outcome from step 3, and the text from 6.

    Failing runs go on for longer, which must tell nothing.
    """
    generator = np.random.default_rng(0)
    store, runs = lp.ActivationStore.create(tmp_path_factory.mktemp("outcomes") / "store"), []
    for task, ease in enumerate(generator.normal(0, 2, 90)):
        for rollout in range(6):
            resolved = generator.logistic() < ease
            t = np.arange(generator.integers(5, 9 if resolved else 12))
            first, second = generator.normal(size=(2, len(t), 3))
            first[:, 0] += 3 * ease
            second[:, 0] += 1.5 * resolved * (t >= KNOWN_FROM)
            store.add(f"{task}/{rollout}", {1: first, 2: second}, steps=t)
            said = [
                f"it {'works' if resolved else 'fails'}" * (step >= TOLD_FROM)
                for step in t.tolist()
            ]
            messages = [Message("assistant", text) for text in said]
            labels = {"resolved": resolved, "late": t > 2}
            runs.append(
                lp.Trajectory(f"{task}/{rollout}", task_id=task, messages=messages, labels=labels)
            )
    return store, runs, sweep(store, runs, 0, folds=3)


def test_it_finds_when_the_state_knows_and_when_only_the_state_does(outcomes):
    table = outcomes[2].by_step("resolved").to_frame().set_index("step")
    assert (table.loc[: KNOWN_FROM - 1, "auc_low"] < 0.5).all()
    assert (table.loc[KNOWN_FROM:TOLD_FROM, "auc_low"] > 0.6).all()
    assert (table.loc[KNOWN_FROM : TOLD_FROM - 1, "gain_low"] > 0).all()
    assert table.loc[TOLD_FROM, "observer"] == 1 and table.loc[TOLD_FROM, "gain"] <= 0
    assert table.loc[9, "tasks"] == 0 and np.isnan(table.loc[9, "auc"])  # only failures are left
    assert f"first at step {KNOWN_FROM}" in flat(outcomes[2].by_step("resolved"))


def test_each_step_equals_counting_pairs_by_hand(outcomes):
    store, runs, result = outcomes
    for t, found in result.by_step("resolved").to_frame().iloc[[0, 6]].iterrows():
        folds = []
        for number, fold in enumerate(result.split):
            probe = result.probe("resolved", matched=True, fold=number)
            going = [run for run in runs if run.task_id in fold.test and run.n_steps > t]
            x = np.array([store.rows(run.id, probe.layer)[t] for run in going])
            facts = [(run.task_id, run.labels("resolved")[0]) for run in going]
            folds.append(
                pd.DataFrame(facts, columns=["task", "y"]).assign(s=probe.decision_function(x))
            )
        rows = pd.concat(folds)
        pairs = rows[rows.y == 1].merge(rows[rows.y == 0], on="task")
        assert found.auc == pytest.approx((pairs.s_x > pairs.s_y).mean())
        assert found.all_pairs == pytest.approx(np.mean([roc_auc_score(f.y, f.s) for f in folds]))
        assert (found.tasks, found.runs) == (pairs.task.nunique(), len(rows))


def test_the_summary_shows_the_auc_within_a_task_at_the_layer_that_has_it(outcomes):
    result = outcomes[2]
    horizon, within = result.horizon("resolved"), cell(result, "matched", 0, name="resolved")
    assert (horizon.layer, horizon.matched_layer, horizon.controlled) == (1, 2, None)
    assert cell(result, "current", 0, name="resolved").auc > 0.8 > within.auc > 0.6
    assert f"has this outcome (AUC {within.auc:.2f}), beyond the observer" in flat(result)
    with pytest.raises(ValueError, match="constant over each"):
        result.by_step("late")


def test_the_figure_and_the_report_draw_the_table(outcomes, tmp_path):
    outcome = outcomes[2].by_step("resolved")
    drawn = line(draw(outcome.plot()).axes[0], "probe, within a task").get_ydata()
    np.testing.assert_array_equal(drawn[:7], outcome.to_frame()["auc"][:7])
    assert "first at step 3" in outcomes[2].report(tmp_path / "report.html").read_text()


def test_a_comparison_on_one_split_is_the_difference_of_the_tables(study):
    first, second = (sweep(*study, layers=[n], folds=2, baselines=False) for n in (SIGNAL_LAYER, 1))
    comparison = first.compare(second)
    table = comparison.to_frame()
    assert set(table.analysis) == {"current", "matched", "controlled", "news"}
    for row in table.itertuples():
        ours, theirs = (cell(each, row.analysis, row.k)[row.statistic] for each in (first, second))
        assert (row.first, row.difference) == pytest.approx((ours, ours - theirs), abs=1e-6)
    assert (table.query("k < 3").difference_low > 0).all()
    assert "The first is higher in AUC now" in flat(comparison)
    same = first.compare(first).to_frame()
    assert not same[["difference", "difference_low", "difference_high"]].to_numpy().any()
    assert len(draw(comparison.plot()).axes) == 1


def test_a_comparison_of_other_runs_counts_only_the_shared_test_tasks(result, tmp_path):
    store, runs = planted_study(tmp_path / "store", tasks=80, rollouts=3, steps=12, seed=1)
    other = sweep(store, runs, 1, folds=2, baselines=False)
    comparison = result.compare(other)
    now = comparison.to_frame().iloc[0]
    assert comparison.n_tasks == 9 and comparison.to_frame().k.max() == 1
    assert now["first"] == pytest.approx(cell(result, "current", 0).auc)
    aucs = []
    for number, fold in enumerate(other.split):
        own = [run for run in runs if run.task_id in set(fold.test) & set(result.split[0].test)]
        if own:
            x = np.concatenate([store.rows(run.id, SIGNAL_LAYER) for run in own])
            y = np.concatenate([run.labels("solved").repeat(2) for run in own])
            aucs.append(roc_auc_score(y, other.probe("solved", fold=number).decision_function(x)))
    assert now["second"] == pytest.approx(np.mean(aucs), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "share . test tasks"),
        ({"timing": "same_step"}, "timing"),
        ({"at_risk": {"solved": 1}}, "at_risk"),
    ],
)
def test_results_that_cannot_be_paired_are_refused(study, result, options, message):
    with pytest.raises(ValueError, match=message):
        result.compare(sweep(*study, 1, baselines=False, **options))
