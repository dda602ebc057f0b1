"""Step rows, kinds, attention and log-probabilities in a sweep."""

import numpy as np
import pandas as pd
import pytest
import torch

import latentprog as lp
from latentprog.trajectories import RecordedTokens
from latentprog.trajectories.tokens import StepTokens
from tests.horizon.planted import cell, flat, planted_runs, sparse_study, sweep
from tests.recording.test_recorder import record
from tests.recording.tiny import tiny_run
from tests.test_stored_formats import FIXTURES

QUICK = {"baselines": False, "resamples": 100}
KINDS = ["reasoning", "reasoning", "content", "action"]


def probe_rows(result):
    table = result.to_frame()
    return table[table["predictor"] == "probe"].reset_index(drop=True)[["auc", "auc_low", "rows"]]


@pytest.fixture(scope="module")
def planted():
    return list(planted_runs(1, tasks=40, rollouts=4, steps=6, rows=4))


def stored(path, planted, reduce=None, **options):
    """`reduce` turns [step, row, d] into the rows to store in their place."""
    store = lp.ActivationStore.create(path, **options)
    for run, rows, steps in planted:
        if reduce:
            x = reduce(rows[2].view(6, 4, -1))
            store.add(run.id, {2: x.flatten(0, 1)}, steps=np.arange(6).repeat(x.shape[1]))
        else:
            store.add(run.id, {2: rows[2]}, steps=steps, kinds=KINDS * 6)
    return store, [run for run, _, _ in planted]


@pytest.mark.parametrize(
    ("options", "by_hand"),
    [
        ({"rows": "step_mean"}, lambda x: x.mean(1, keepdim=True)),
        ({"rows": "step_last"}, lambda x: x[:, 3:]),
        ({"kinds": ["reasoning", "action"]}, lambda x: x[:, [0, 1, 3]]),
        ({"kinds": "reasoning", "rows": "step_last"}, lambda x: x[:, 1:2]),
    ],
)
def test_a_choice_of_rows_equals_a_store_of_just_those(tmp_path, planted, options, by_hand):
    study = stored(tmp_path / "all", planted)
    found = sweep(*study, 1, **options, **QUICK)
    expected = sweep(*stored(tmp_path / "own", planted, by_hand), 1, **QUICK)
    pd.testing.assert_frame_equal(probe_rows(found), probe_rows(expected), atol=2e-3)
    assert (found.step_scores["tokens"] == 4).all()  # Savings count all that was written.


def test_step_means_are_named_compared_transferred_and_kept_apart_in_checkpoints(tmp_path, planted):
    study = stored(tmp_path / "store", planted)
    tokens, means = (
        lp.HorizonSweep(1, folds=3, rows=rows, **QUICK).run(*study, checkpoints=tmp_path / "kept")
        for rows in ("tokens", "step_mean")
    )
    comparison = means.compare(tokens)
    assert comparison.to_frame()["difference_low"][0] > 0
    assert "step means" in comparison.names[0] and "960 rows (step means)" in flat(means)
    other = stored(tmp_path / "other", list(planted_runs(tasks=60, steps=6, rows=4, prefix="new")))
    moved = means.transfer(*other).to_frame()
    assert moved["transferred"][0] > 0.95 > cell(tokens, "current", 0).auc
    with pytest.raises(ValueError, match="same rows"):
        means.transfer(*study, own=tokens)


def test_a_pooled_store_sweeps_as_the_step_means_of_all_its_tokens(tmp_path):
    generator = np.random.default_rng(0)
    runs = [
        tiny_run(f"run{n}" * (1 + n % 3), f"task{n // 2}", reasoning=True, calls=True).with_labels(
            "y", generator.integers(2, size=3)
        )
        for n in range(16)
    ]
    tokens = record(runs, tmp_path / "tokens", stride=1, recorder={"layers": [2]})
    pooled = record(runs, tmp_path / "pooled", pool="step", recorder={"layers": [2]})
    options = {"kinds": ["reasoning", "content"], "l2": 1, **QUICK}
    found, expected = (
        sweep(pooled, runs, 0, **options),
        sweep(tokens, runs, 0, rows="step_mean", **options),
    )
    assert found.settings.rows == "step_mean"
    pd.testing.assert_frame_equal(found.step_scores, expected.step_scores, atol=1e-3)
    assert found.examples[0].steps[0].pieces == expected.examples[0].steps[0].pieces
    with pytest.raises(ValueError, match="without pool="):
        sweep(pooled, runs, 0, probe=lp.AttentionProbe())


def test_the_length_of_a_reply_is_no_look_ahead_although_a_mean_shows_it(tmp_path):
    generator, store, runs = np.random.default_rng(0), lp.ActivationStore.create(tmp_path), []
    for run, _, _ in planted_runs(tasks=80, steps=6):
        is_close = np.diff(run.labels("solved"), append=0) == 1
        steps = np.arange(6).repeat(generator.poisson(2 + 8 * is_close) + 1)
        rows = generator.normal(size=(len(steps), 2)) + 9 * np.diff(steps, prepend=-1)[:, None]
        store.add(run.id, {1: rows}, steps=steps)
        runs.append(run)
    result = sweep(store, runs, 1, rows="step_mean", **QUICK)
    assert cell(result, "matched", 1).auc > 0.9
    assert (result.horizon("solved").matched, result.horizon("solved").controlled) == (0, 0)


def test_kinds_that_are_not_there_are_refused(tmp_path, planted):
    store, runs = lp.ActivationStore.create(tmp_path), [run for run, _, _ in planted]
    for run, rows, steps in planted:
        store.add(run.id, rows, steps=steps, kinds=["action"] * len(steps))
    with pytest.raises(ValueError, match=r"has the kind 'reasoning'. Their kinds are \['action'\]"):
        sweep(store, runs, 1, kinds=["action", "reasoning"])
    old = lp.ActivationStore.open(FIXTURES / "activations-v1")
    assert old.kinds(old.run_ids[0]) is None and old.site == "residual"
    with pytest.raises(ValueError, match="has no kinds"):
        sweep(*stored(tmp_path / "none", planted, lambda x: x), 1, kinds=["action"])
    for options in ({"kinds": ["thought"]}, {"kinds": []}, {"rows": "steps"}):
        with pytest.raises(ValueError, match="must"):
            lp.HorizonSweep(**options)


def test_a_probe_of_another_site_is_refused(tmp_path, planted):
    mlp, residual = (
        stored(tmp_path / "mlp", planted, site="mlp"),
        stored(tmp_path / "other", planted),
    )
    result = sweep(*mlp, 0, **QUICK)
    result.probe("solved").save(tmp_path / "probe")
    with pytest.raises(ValueError, match=r"site 'mlp'.*site 'residual'"):
        lp.LinearProbe.load(tmp_path / "probe").predict(lp.probes.Rows.from_store(residual[0], 2))
    with pytest.raises(ValueError, match="site 'mlp'"):
        result.transfer(*residual)
    assert "mlp outputs" in flat(result)


def test_attention_recovers_a_look_ahead_that_one_token_in_24_carries(tmp_path):
    study = sparse_study(tmp_path / "store", look_ahead=1)
    assert cell(sweep(*study, 1, **QUICK), "matched", 1).auc < 0.55
    attending = lp.HorizonSweep(2, probe=lp.AttentionProbe(), folds=2, resamples=200)
    result = attending.run(*study, checkpoints=tmp_path / "kept")
    assert cell(result, "matched", 1).auc_low > 0.7
    assert (result.horizon("solved").matched, result.horizon("solved").controlled) == (1, 1)
    assert abs(cell(result, "matched", 1, "token shuffle").auc - 0.5) < 0.15

    result.save(tmp_path / "result")
    loaded = lp.HorizonResult.load(tmp_path / "result")
    example = loaded.examples[0]
    fold = next(n for n, fold in enumerate(loaded.split) if example.task_id in fold.test)
    probe, rows = (
        loaded.probe("solved", fold=fold),
        lp.probes.Rows.from_store(study[0], 1, [example.id]),
    )
    shown = [
        [getattr(s, name)["solved"] for s in example.steps]
        for name in ("attention", "probabilities")
    ]
    np.testing.assert_allclose(np.ravel(shown[0]), probe.attention(rows), atol=1e-3)
    np.testing.assert_allclose(np.ravel(shown[1]), probe.predict_proba(rows)[:, 1], atol=1e-3)
    assert loaded.transfer(*study).to_frame()["transferred"][0] > 0.95


@pytest.mark.parametrize("source", ["run", "store"])
def test_a_state_that_echoes_the_models_confidence_has_no_look_ahead(tmp_path, source):
    generator, runs, bare = np.random.default_rng(0), [], []
    store = lp.ActivationStore.create(tmp_path, options={"logprobs": source == "store"})
    for run, _, _ in planted_runs(tasks=80, steps=6):
        is_close = np.diff(run.labels("solved"), append=0) == 1
        doubt = generator.lognormal(-1.5 * is_close, 0.5)
        sure = np.stack([-doubt, np.ones(6)], 1).astype("f4")
        details = {"confidence": sure, "token_counts": np.ones(6, int)} if source == "store" else {}
        info = lp.recording.RunInfo(run_id=run.id)
        store.write(info, {1: torch.tensor(np.log(doubt))[:, None]}, np.arange(6), None, details)
        tokens = RecordedTokens(tuple(StepTokens(0, [1], [2], [-each]) for each in doubt))
        runs.append(run.replace(tokens=tokens) if source == "run" else run)
        bare.append(run)
    horizon = sweep(store, runs, 1, **QUICK).horizon("solved")
    assert (horizon.matched, horizon.controlled) == (1, 0)
    assert "its own log-probabilities" in horizon.explained_by
    if source == "run":
        assert sweep(store, bare, 1, **QUICK).horizon("solved").controlled == 1
