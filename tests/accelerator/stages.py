"""Every stage on the device that TEST_DEVICE names, against the CPU. See `test_devices.py`."""

import os
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate import dispatch_model
from torch.overrides import TorchFunctionMode

import latentprog as lp
from latentprog.agents.sampler import RunCache, Sampler
from latentprog.interventions.experiments.patching import losses
from latentprog.probes import Rows, logistic, rows
from latentprog.recording import ResidualStream
from tests.equivalence.samples import planted_embeddings
from tests.horizon.planted import planted_study, sweep
from tests.interventions.samples import GREEDY, fitted_probe
from tests.interventions.test_sites_and_steps import attending
from tests.probes.test_attention import bursts
from tests.probes.test_linear import excess_objective, massive_offset, massive_rows
from tests.recording.tiny import (
    FAMILIES,
    WIDTH,
    assert_close,
    random_ids,
    reference,
    tiny_model,
    tiny_run,
    tiny_tokenizer,
)

KIND = os.environ.get("TEST_DEVICE", "sim")
if KIND == "sim":
    from tests.accelerator.stand_in import state
FIRST = f"{KIND}:0"
SECOND = f"{KIND}:{int(KIND == 'sim' or torch.cuda.device_count() > 1)}"
IDS, TOKENIZER = random_ids(100), tiny_tokenizer()


@contextmanager
def counting_waits():
    """Its `n` is how often the host waited for the device inside the block."""
    count = SimpleNamespace()
    if KIND == "sim":
        before = state.waits
        yield count
        count.n = state.waits - before
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield count
        finally:
            torch.cuda.set_sync_debug_mode("default")
    count.n = sum("synchroniz" in str(warning.message) for warning in caught)


@pytest.fixture(params=[True, False] if KIND == "sim" else [True], ids="float64={}".format)
def any_floats(request):
    """On the stand-in, also as a device without float64."""
    if KIND == "sim":
        state.has_float64 = request.param
    yield
    if KIND == "sim":
        state.has_float64 = True


@pytest.fixture(params=["one device", "two"])
def model(request):
    if request.param == "one device":
        return tiny_model().to(FIRST)
    first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"]
    second = ["model.layers.2", "model.layers.3", "model.norm", "lm_head"]
    return dispatch_model(tiny_model(), dict.fromkeys(first, FIRST) | dict.fromkeys(second, SECOND))


def clustered_rows(n=3000, d=256, targets=8):
    """Heavy tails, and labels that are nearly separable: rounded products stall on these."""
    rng, task = np.random.default_rng(0), np.arange(n) // 50
    mixing = np.arange(1, d + 1)[:, None] ** -0.5 * np.linalg.qr(rng.normal(size=(d, d)))[0]
    x = rng.standard_t(3, (n, d)) @ mixing + 0.3 * rng.normal(size=(n // 50, d))[task]
    y = 3 * rng.normal(size=(n // 50, targets))[task] + rng.logistic(size=(n, targets)) / 2 > 1.5
    return x.astype(np.float32), y.astype(float)


@pytest.mark.parametrize("make", [clustered_rows, massive_rows, massive_offset])
@pytest.mark.parametrize("l2", [1e-3, 1e-5])
def test_a_probe_reaches_the_optimum_whatever_precision_the_caller_set(make, l2, any_floats):
    x, y = make()
    torch.set_float32_matmul_precision("high")
    try:
        probe = lp.LinearProbe(l2, device=FIRST).fit(x, y)
        assert torch.get_float32_matmul_precision() == "high"
        logits = probe.decision_function(x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert probe.converged_.all()
    for target, own in enumerate(y.reshape(len(y), -1).T[:3]):
        assert excess_objective(probe, x, own, target) < 1e-5
    expected = (x.astype(float) @ probe.coef_.T + probe.intercept_).reshape(logits.shape)
    np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-3)


def test_bfloat16_does_the_passes_at_no_cost_in_iterations(monkeypatch):
    monkeypatch.setattr(logistic, "has_fast_bfloat16", lambda device: device.type != "cpu")
    x, y = clustered_rows()
    anchors, evaluate = [], logistic.LogisticObjective.evaluate

    def counting(*arguments, **options):
        anchors.append(options.get("anchors", False))
        return evaluate(*arguments, **options)

    monkeypatch.setattr(logistic.LogisticObjective, "evaluate", counting)
    before = state.rounded_products if KIND == "sim" else 0
    there, here = (lp.LinearProbe(device=device).fit(x, y) for device in (FIRST, "cpu"))
    assert there.n_iter_.sum() <= 1.2 * here.n_iter_.sum()
    # Both products of every pass are rounded, but for the few exact passes that set an anchor.
    assert sum(anchors) < there.n_iter_.max() / 5
    rounded_steps = there.n_iter_.max() - sum(anchors)
    assert KIND != "sim" or state.rounded_products - before > 2 * rounded_steps


@pytest.mark.parametrize("kind", [lp.LinearProbe, lp.MeanDifferenceProbe])
@pytest.mark.parametrize("options", [{}, {"device": FIRST}, {"device": "cpu"}, {"memory_gb": 0}])
def test_rows_may_lie_on_any_device(kind, options, any_floats):
    x, y = clustered_rows(600, 32)
    x = torch.from_numpy(x).bfloat16()
    there, labels = x.to(SECOND), torch.tensor(y).float().to(FIRST)
    probe = kind(**options).fit(there, labels, torch.ones(600, device=SECOND))
    expected = kind(device="cpu").fit(x, y).predict_proba(x)
    np.testing.assert_allclose(probe.predict_proba(there), expected, atol=0.02)


def test_training_and_validation_share_one_budget(monkeypatch):
    made, make = [], Rows.from_array
    monkeypatch.setattr(Rows, "from_array", lambda *a, **k: made.append(make(*a, **k)) or made[-1])
    monkeypatch.setattr(rows, "GPU_BLOCK_VALUES", 1)
    x, y = clustered_rows(5000, 32)
    lp.LinearProbe([1, 0.1], device=FIRST, memory_gb=x.nbytes / 2e9).fit(x, y, validation=(x, y))
    assert 0 < sum(piece.nbytes for each in made for piece in each._resident) <= x.nbytes / 2


@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_the_solver_waits_a_few_times_an_iteration_and_never_for_a_block(monkeypatch):
    x, y = clustered_rows(12_800, 32)
    x, waits = torch.from_numpy(x).to(FIRST), []
    for values in (rows.GPU_BLOCK_VALUES, 1):  # one block, and then 50
        monkeypatch.setattr(rows, "GPU_BLOCK_VALUES", values)
        with counting_waits() as count:
            lp.LinearProbe(tol=0, max_iter=10).fit(x, y)
        waits.append(count.n)
    assert waits[1] <= waits[0] <= 60 + 12 * 10


def test_a_sweep(tmp_path, any_floats):
    study = planted_study(tmp_path, 1, tasks=40, rollouts=4)
    there, here = (sweep(*study, device=device, resamples=50) for device in (FIRST, "cpu"))
    np.testing.assert_allclose(there.to_frame().auc, here.to_frame().auc, atol=0.01)
    assert there.horizon("solved").matched == here.horizon("solved").matched


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_its_rows(family):
    model = tiny_model(family)
    expected = reference(model, IDS)[4]
    for chunk_size in ("auto", 16, None):
        recorder = lp.ActivationRecorder(model.to(FIRST), TOKENIZER, [4], chunk_size=chunk_size)
        assert_close(recorder.capture(IDS.to(FIRST), [3, 99])[4], expected[[3, 99]], 1e-3)


def test_a_store_begun_on_the_cpu_goes_on_there(model, tmp_path, any_floats):
    runs = [tiny_run(f"r{n}", reasoning=True) for n in range(3)]
    recorders = [lp.ActivationRecorder(each, TOKENIZER) for each in (tiny_model(), model)]
    expected = recorders[0].record(runs, tmp_path / "cpu", progress=False)
    recorders[0].record(runs[:1], tmp_path / "both", progress=False)
    store = recorders[1].record(runs, tmp_path / "both", progress=False)
    assert_close(store.rows("r2", 4), expected.rows("r2", 4), 1e-4)
    means = [r.pool([IDS, IDS[:50]], [[(1, 9)], [(2, 30)]], progress=False) for r in recorders]
    assert_close(*means, 1e-4)


def test_pooled_rows_and_log_probabilities(model, tmp_path, any_floats):
    runs = [tiny_run(f"r{n}", reasoning=True) for n in range(2)]
    here, there = (
        lp.ActivationRecorder(each, TOKENIZER, [1, 3], site="mlp").record(
            runs, tmp_path / name, pool="step", logprobs=True, progress=False
        )
        for name, each in (("cpu", tiny_model()), ("device", model))
    )
    assert_close(there.rows("r1", 3), here.rows("r1", 3), 1e-4)
    np.testing.assert_allclose(there.logprobs("r1"), here.logprobs("r1"), atol=1e-3)


def test_attention_and_ridge_probes(any_floats):
    x, y, _ = bursts([20, 4], tokens=6)
    there, here = (lp.AttentionProbe(2, epochs=5, device=d).fit(x, y) for d in (FIRST, "cpu"))
    np.testing.assert_allclose(there.decision_function(x), here.decision_function(x), atol=0.02)
    x, y = clustered_rows(600, 32)
    y[:100, 0] = np.nan
    there, here = (lp.RidgeProbe(device=device).fit(x, y) for device in (FIRST, "cpu"))
    np.testing.assert_allclose(there.predict(x), here.predict(x), atol=1e-3)


def test_an_attention_probe_runs_live(model, any_floats):
    found = []
    for each in (tiny_model(), model):
        with lp.Monitor(each, attending(2)) as monitor:
            for _ in range(2):
                each.generate(IDS[None, :9].to(each.device), **GREEDY)
        found.append(monitor.scores)
    np.testing.assert_allclose(*found, atol=1e-3)


def test_recording_waits_for_each_pass_and_not_for_each_row():
    recorder, waits = lp.ActivationRecorder(tiny_model().to(FIRST), TOKENIZER, [2, 4]), []
    for positions in ([99], None):
        with counting_waits() as count:
            recorder.capture(IDS, positions)
        waits.append(count.n)
    assert waits[1] <= waits[0] <= 16


class AttentionSizes(TorchFunctionMode):
    """The most scores that a kernel which holds them all would have held for a head."""

    most = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.most = max(self.most, args[0].shape[-2] * args[1].shape[-2])
        return func(*args, **kwargs or {})


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("config", "chunk_size"), [({}, "auto"), ({}, None), (DYNAMIC_ROPE, "auto")]
)
def test_a_long_float32_run_builds_no_square_matrix(config, chunk_size):
    model, length = tiny_model(max_position_embeddings=9000, **config), 9000
    ids = random_ids(length)
    expected = reference(model, ids)[2, -9:]
    recorder = lp.ActivationRecorder(model.to(FIRST), TOKENIZER, [2], chunk_size=chunk_size)
    with AttentionSizes() as sizes:
        assert_close(recorder.capture(ids, range(-9, 0))[2], expected, 1e-3)
    assert 0 < sizes.most <= (4096 if KIND == "cuda" else 512) * length


def test_edits_and_a_monitor_add_no_wait_for_a_token(model, any_floats):
    donor = np.random.default_rng(0).normal(size=(2, WIDTH))

    def generate(model, n_tokens, is_edited=True):
        ids = IDS[None, :10].to(model.device)
        monitor = lp.Monitor(model, {"a": fitted_probe(1), "b": fitted_probe(4)})
        edits = [
            lp.steer(model, fitted_probe(3), 1.0, positions="generated"),
            lp.ablate(model, fitted_probe(1), positions=slice(2, None)),
            lp.patch(model, donor, layer=4, positions=[1, -1]),
        ]
        with counting_waits() as count, ExitStack() as stack:
            for each in [*edits, monitor] if is_edited else ():
                stack.enter_context(each)
            model.generate(ids, **GREEDY | {"max_new_tokens": n_tokens})
        return count.n, monitor

    (short, _), (long, monitor) = (generate(model, n) for n in (5, 25))
    assert long - short <= generate(model, 25, False)[0] - generate(model, 5, False)[0]
    np.testing.assert_allclose(monitor.scores, generate(tiny_model(), 25)[1].scores, atol=1e-2)


def test_the_sampler_writes_as_on_the_cpu_and_waits_a_few_times_a_token(model, any_floats):
    def replies(model, n_runs=3):
        sampler = Sampler(model, 1.0, 40, 0.9)

        def reply(n):
            prompt = IDS[: 20 + n].tolist()
            return sampler.sample(
                RunCache(str(n)), prompt, random.Random(n), lambda r: len(r) == 10
            )

        with ThreadPoolExecutor(n_runs) as pool:
            return list(pool.map(reply, range(n_runs)))

    assert replies(model) == replies(tiny_model())
    with counting_waits() as count:
        replies(model, 1)
    assert count.n <= 10 * 10


def test_the_patching_pass(model):
    arguments = 2, IDS.tolist(), np.ones((2, WIDTH)), np.eye(WIDTH)[:2], np.eye(WIDTH)[2:4]
    there, here = (losses(ResidualStream(each), *arguments) for each in (model, tiny_model()))
    np.testing.assert_allclose(there, here, atol=1e-4)


def test_metrics_and_contrastive_estimators(any_floats):
    torch.manual_seed(0)
    grid, x, group = torch.randn(8, 2, 2, 3, 16), torch.randn(48, 16), torch.arange(48) // 6

    def scores(device):
        h, rows, g, language = (t.to(device) for t in (grid, x, group, torch.arange(48) % 3))
        return [
            lp.metrics.clsa(h),
            lp.metrics.rsa(h),
            lp.metrics.cka(rows, x.square()),
            lp.metrics.recall_at_k(rows, g),
            lp.metrics.two_way_choice(rows, g, g // 2, language),
            lp.metrics.cross_language_top1(rows, g, language),
            lp.metrics.auc(language > 0, rows[:, 0]),
            abs(lp.ContrastivePCA(2).fit(rows, x.square()).components_).sum(),
            abs(lp.ContrastiveProbe(4).fit(rows, g, g // 2).components_).sum(),
        ]

    # The stand-in has gradients only on its first device.
    np.testing.assert_allclose(scores(FIRST), scores("cpu"), rtol=1e-3)


def test_the_equivalence_study(any_floats):
    options = {"probe": lp.ContrastiveProbe(16, steps=10), "ranks": (4, 8), "resamples": 50}
    there, here = (
        lp.EquivalenceStudy("rust", permutations=50, device=device, **options)
        .run(planted_embeddings(), progress=False)
        .to_frame()
        for device in (FIRST, "cpu")
    )
    pd.testing.assert_frame_equal(there, here, atol=0.03)
