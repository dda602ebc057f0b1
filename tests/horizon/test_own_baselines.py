"""A user's baselines in a sweep: numbers, texts and other stores."""

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import latentprog as lp
from latentprog.horizon import Baseline
from latentprog.horizon.text import count_terms
from tests.horizon.planted import SIGNAL_LAYER, cell, flat, row_table, sweep
from tests.horizon.test_baselines import with_text
from tests.plots.samples import AWKWARD, draw, words


def hint(run):
    """The label now and the one two steps on, in noise."""
    labels = run.labels("solved")
    noise = np.random.default_rng(list(run.id.encode())).normal(size=(run.n_steps, 2))
    return np.column_stack([labels, np.roll(labels, -2)]) + noise


def copied(store, path, change):
    """Another store, with `change(rows, steps)` of each run's signal layer as its layer 5."""
    other = lp.ActivationStore.create(path)
    for run_id in store.run_ids:
        rows, steps = change(store.rows(run_id, SIGNAL_LAYER), store.steps(run_id))
        other.add(run_id, {0: 0 * rows, 5: rows}, steps=steps)
    return other


def test_it_equals_scikit_learn_by_hand_and_appears_everywhere(study, tmp_path):
    name = f"../{AWKWARD}"
    guess = Baseline(name, hint, "A noisy <hint>.")
    sweeping = lp.HorizonSweep(3, l2=0.1, baselines=[guess])
    result = sweeping.run(*study, checkpoints=tmp_path / "kept", progress=False)
    _, rows = row_table(*study)
    x = np.array([hint(run)[t] for run, t in zip(rows.run, rows.t, strict=True)])
    train, test = (rows.task.isin(result.split[0][part]) for part in (0, 2))
    oracle = make_pipeline(StandardScaler(), LogisticRegression(C=10 / train.sum(), tol=1e-9))
    scores = oracle.fit(x[train], rows.label[train]).decision_function(x[test])
    found, probe = cell(result, "current", 0, name), cell(result, "current", 0)
    assert found.auc == pytest.approx(roc_auc_score(rows.label[test], scores), abs=1e-3)
    assert (found.rows, found.lead) == (probe.rows, pytest.approx(probe.auc - found.auc, abs=1e-6))
    assert cell(result, "controlled", 2, name).auc_low > 0.5

    result.save(tmp_path)
    loaded = lp.HorizonResult.load(tmp_path)
    assert name in flat(loaded) and set(lp.horizon.BASELINES) < set(loaded.baselines)
    for plot in (lp.plots.best_layer_auc, lp.plots.auc_by_horizon, lp.plots.matched_auc):
        assert name in words(draw(plot(loaded)))
    assert "A noisy &lt;hint&gt;." in loaded.report(tmp_path / "report.html").read_text()
    assert len({path.parent for path in (tmp_path / "kept").rglob("*.safetensors")}) == 1


def test_texts_are_read_as_the_built_in_ones_are(study):
    store, runs = study
    runs = [with_text(r, "fix it", lambda t, r=r: f"{hint(r)[t, 0] > 0.5} and {t}") for r in runs]
    again = Baseline("again", lambda run: np.array(["", *(s.output for s in run.steps[:-1])]))
    table = sweep(store, runs, baselines=[again]).to_frame().set_index("predictor")
    assert table.loc["again", "auc"].max() > 0.6
    np.testing.assert_array_equal(table.loc["again", "auc"], table.loc["last output", "auc"])


def test_a_copy_of_the_store_ties_with_the_probe_and_leaves_no_horizon(study, result, tmp_path):
    twice = copied(
        study[0], tmp_path / "copy", lambda x, t: (x.repeat_interleave(2, 0), t.repeat(2))
    )
    found = sweep(*study, baselines=[Baseline("reader", twice)])
    for analysis, k in (("current", 0), ("pooled", 2), ("matched", 1)):
        assert cell(found, analysis, k, "reader").lead == pytest.approx(0, abs=1e-3)
        assert cell(found, analysis, k, "reader").rows == cell(found, analysis, k).rows
    assert (result.horizon("solved").controlled, found.horizon("solved").controlled) == (2, 0)
    assert "“reader”" in found.horizon("solved").explained_by


def test_a_store_may_lack_a_few_steps_but_not_the_ends_of_runs(study, tmp_path):
    def without(is_dropped, name):
        return copied(
            study[0], tmp_path / name, lambda x, t: (x[~is_dropped(x, t)], t[~is_dropped(x, t)])
        )

    gaps = without(lambda x, t: np.isin(t, [0, 5]) & bool(x[0, 9] > 1.3), "gaps")
    found = cell(sweep(*study, baselines=[Baseline("reader", gaps)]), "current", 0, "reader")
    assert 0 < abs(found.lead) < 0.01
    with pytest.raises(ValueError, match=r"'reader'.*no rows for 1,440 of the 4,320 steps"):
        sweep(*study, baselines=[Baseline("reader", without(lambda x, t: t > 7, "cut"))])


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (lambda run: np.ones((11, 2)), r"shape is \(11, 2\), but the run has 12 steps"),
        (lambda run: ["a"] * 13, "13 texts"),
        (lambda run: np.where(np.arange(12) == 4, np.nan, 1), "step 4 holds NaN"),
        (lambda run: np.ones((12, 1 + run.id.endswith("5"))), "2 wide, where .* 1 wide"),
        (lambda run: None, r"shape is \(\)"),
        (lambda run: [["a"]] * 12, "could not convert"),
        (lambda run: np.ones((12, 20_000)), "the limit is 16,384"),
    ],
)
def test_bad_features_are_refused_before_any_fitting(study, tmp_path, features, message):
    sweeping = lp.HorizonSweep(1, baselines=[Baseline("mine", features)])
    with pytest.raises(ValueError, match=f"Baseline 'mine'.* run 'task0/.*{message}"):
        sweeping.run(*study, checkpoints=tmp_path, progress=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("names", [["a", "a"], ["position"], ["probe"], ["observer"]])
def test_a_name_may_be_used_once(names):
    with pytest.raises(ValueError, match=f"Duplicate baseline name.*{names[0]}"):
        lp.HorizonSweep(baselines=[Baseline(name, hint) for name in names])


def test_a_new_or_changed_baseline_is_all_that_a_resumed_sweep_fits(study, tmp_path):
    def run(*baselines):
        result = lp.HorizonSweep(1, baselines=baselines).run(*study, checkpoints=tmp_path)
        return result, {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.safetensors")}

    _, bare = run()
    first, one = run(Baseline("mine", hint))
    second, two = run(Baseline("mine", lambda run: hint(run)[:, 1]))
    assert bare.items() < one.items() < two.items() and len(two) == len(bare) + 2
    assert cell(first, "current", 0, "mine").auc > cell(second, "current", 0, "mine").auc
    pd.testing.assert_frame_equal(run(Baseline("mine", hint))[0].to_frame(), first.to_frame())


def test_identical_prompts_score_exactly_chance(study):
    store, runs = study

    def prompt(run):
        words = np.random.default_rng(list(run.task_id.encode())).zipf(1.2, 300)
        return " ".join(f"w{word}" for word in words)

    result = sweep(store, [with_text(run, prompt(run), str) for run in runs], folds=2)
    table = result.to_frame().query("predictor == 'prompt only (text)' and analysis == 'matched'")
    assert set(table["auc"]) == {0.5}


@pytest.mark.parametrize("seed", range(4))
def test_terms_are_counted_as_scikit_learn_counts_them(seed):
    generator = np.random.default_rng(seed)
    parts = ["a", "B", "b", "é", "İ", "x_1", "名前", " ", " ", "\n", "(", "\ud83d"]
    texts = [
        "".join(generator.choice(parts, size)) for size in generator.integers(10**seed, size=9)
    ]
    oracle = HashingVectorizer(
        token_pattern=r"\w+", ngram_range=(1, 2), alternate_sign=False, norm=None
    )
    assert (count_terms(texts).counts != oracle.transform(texts)).nnz == 0
