"""Early stopping and best-of-n, against plain loops over the same runs."""

import dataclasses
from itertools import combinations

import numpy as np
import pytest

import latentprog as lp
from latentprog.interventions import best_of_n, early_stopping
from tests.horizon.planted import planted_study


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    store, runs = planted_study(tmp_path_factory.mktemp("store"), tasks=45, rollouts=4, steps=8)
    sweep = lp.HorizonSweep(k_max=0, folds=3, baselines=False, matched=False, resamples=50)
    result = sweep.run(store, runs, progress=False)
    # Runs of unequal length and with gaps, steps of unequal size, tasks with fewer runs, and ties.
    generator, steps = np.random.default_rng(0), result.step_scores
    steps = steps.assign(
        tokens=generator.integers(1, 9, len(steps)),
        probability=(8 * steps["probability"]).round() / 8,
    )
    kept = (generator.random(len(steps)) < 0.8) & ~steps["run"].str.endswith("1/3")
    return dataclasses.replace(result, step_scores=steps[kept])


def with_steps(result, **columns):
    return dataclasses.replace(result, step_scores=result.step_scores.assign(**columns))


def replay(steps, rule_of_fold):
    """The shares saved and lost when each run's log is shown to a rule, one step at a time."""
    saved, lost = 0, []
    for (fold, _), run in steps.groupby(["fold", "run"]):
        by_step, left = dict(zip(run["step"], run["probability"], strict=True)), 0
        for t in range(run["step"].max()):
            if rule_of_fold(fold)({"solved": [by_step.get(s) for s in range(t + 1)]}):
                left = run["tokens"][run["step"] > t].sum()
                break
        saved += left
        lost += [left > 0] * int(run["outcome"].iloc[0])
    return saved / steps["tokens"].sum(), np.mean(lost)


def test_the_curve_is_what_its_rules_do_live_and_they_keep_their_budget_on_validation(result):
    curve = early_stopping(result, "solved", budgets=[0.3, 0.05])
    table, steps = curve.to_frame().set_index(["rule", "budget"]), result.step_scores
    for budget in (0.05, 0.3):
        rules = {fold: curve.rules[fold, budget] for fold in range(3)}
        row = table.loc["probe", budget]
        assert replay(steps[steps["part"] == "test"], rules.get) == pytest.approx(
            (row["saved"], row["lost"])
        )
        assert row["saved_low"] < row["saved"] < row["saved_high"]
        for _, own in steps[steps["part"] == "validation"].groupby("fold"):
            assert replay(own, rules.get)[1] <= budget
    assert table.loc[("probe", 0.3), "saved"] > table.loc[("step limit", 0.3), "saved_high"]
    assert curve.rule(0.3) == curve.rules[result.probe_fold("solved"), 0.3]
    assert "tokens saved" in repr(curve)
    assert len(curve.plot().axes) == 1


def test_test_runs_choose_nothing(result):
    steps = result.step_scores
    flipped = with_steps(
        result, outcome=steps["outcome"].where(steps["part"] != "test", 1 - steps["outcome"])
    )
    assert early_stopping(flipped, "solved").rules == early_stopping(result, "solved").rules
    assert best_of_n(flipped, "solved").run_scores == best_of_n(result, "solved").run_scores


def test_a_perfect_probe_loses_nothing_and_matches_the_oracle(result):
    perfect = with_steps(result, probability=result.step_scores["outcome"])
    table = early_stopping(perfect, "solved", budgets=[0]).to_frame().set_index("rule")
    tested = result.step_scores.query("part == 'test'")
    later = tested[tested.duplicated("run") & (tested["outcome"] == 0)]
    assert table.loc["probe", "saved"] == pytest.approx(
        later["tokens"].sum() / tested["tokens"].sum()
    )
    assert table.loc["probe", "lost"] == 0
    table = best_of_n(perfect, "solved").to_frame()
    np.testing.assert_allclose(table["probe"], table["oracle"])


def test_without_a_solved_validation_run_nothing_is_stopped(result):
    steps = result.step_scores
    unsolved = with_steps(result, outcome=steps["outcome"] * (steps["part"] == "test"))
    assert not early_stopping(unsolved, "solved").to_frame()["saved"].any()


def test_best_of_n_is_the_mean_over_every_subset(result):
    found = best_of_n(result, "solved")
    for row in found.to_frame().itertuples():
        rates = []
        for (fold, _), steps in result.step_scores.query("part == 'test'").groupby(
            ["fold", "task"]
        ):
            scores = steps.groupby("run")["probability"].agg(found.run_scores[fold]).to_numpy()
            solved = steps.groupby("run")["outcome"].first().to_numpy()
            subsets = [
                (scores[[*s]], solved[[*s]]) for s in combinations(range(len(scores)), row.n)
            ]
            own = [(y[s == s.max()].mean(), y.mean(), y.max()) for s, y in subsets]
            rates += [np.mean(own, 0)] if own else []
        assert row.tasks == len(rates)
        assert (row.probe, row.random, row.oracle) == pytest.approx(np.mean(rates, 0))
    assert row.gain_low > 0
    assert "oracle" in repr(found)
    assert len(found.plot().axes) == 1


def test_a_constant_probe_gains_nothing(result):
    gain = best_of_n(with_steps(result, probability=0.5), "solved").to_frame()["gain"]
    np.testing.assert_allclose(gain, 0, atol=1e-12)


def test_what_cannot_be_answered_is_refused(result):
    with pytest.raises(KeyError, match="no property"):
        early_stopping(result)
    with pytest.raises(ValueError, match="known outcome"):
        best_of_n(with_steps(result, outcome=np.nan), "solved")
    with pytest.raises(ValueError, match="several rollouts"):
        best_of_n(with_steps(result, task=result.step_scores["run"]), "solved")
    with pytest.raises(ValueError, match="budgets"):
        early_stopping(result, "solved").rule(0.123)
