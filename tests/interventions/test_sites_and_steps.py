"""Probes of other sites, of whole steps and of quantities, live and in edits."""

import numpy as np
import pytest
import torch
from scipy.special import expit

import latentprog as lp
from latentprog.interventions import AgentMonitor
from latentprog.probes.rows import ReadFrom
from tests.interventions.samples import (
    GREEDY,
    fitted_probe,
    local_model,
    padded_batch,
    training_rows,
)
from tests.interventions.test_agent_monitor import OPTIONS, TASKS
from tests.probes.test_attention import by_definition
from tests.recording.tiny import random_ids, tiny_model
from tests.test_stored_formats import FIXTURES


def attending(window=1):
    x = training_rows().reshape(10, 5, 4, -1)
    probe = lp.AttentionProbe(window, layer=2, epochs=4).fit(x, x[..., 0].max(2).ravel() > 1)
    probe.query_ = probe.query_ * 10  # far from uniform
    return probe


def ridge():
    return lp.RidgeProbe(layer=2).fit(training_rows(), 9 * training_rows()[:, 0])


def captured(model, ids, layer=2, site="residual"):
    return lp.ActivationRecorder(model, layers=[layer], site=site).capture(ids)


def test_a_monitor_reads_each_probes_own_site():
    model, ids = tiny_model(), random_ids(9)
    probes = {site: fitted_probe(site=site) for site in ("residual", "mlp", "attention")}
    with lp.Monitor(model, probes | {"count": ridge()}) as monitor:
        model(ids[None])
    for column, (site, probe) in enumerate(probes.items()):
        expected = probe.decision_function(captured(model, ids, site=site)[2])
        np.testing.assert_allclose(monitor.scores[0, :, column], expected, atol=1e-4)
    values = ridge().predict(captured(model, ids)[2])
    np.testing.assert_allclose(monitor.probabilities[0, :, 3], values, atol=1e-3)


@pytest.mark.parametrize("site", ["attention", "mlp"])
def test_edits_act_at_the_site_of_their_probe_or_donor(site):
    model, ids, probe = tiny_model(), random_ids(9), fitted_probe(site=site)
    before, donor = (captured(model, each, site=site) for each in (ids, random_ids(9, seed=1)))
    with lp.steer(model, probe, 2):
        rise = probe.decision_function(captured(model, ids, site=site)[2])
    np.testing.assert_allclose(
        rise - probe.decision_function(before[2]), 2 * probe.score_std_[0], 1e-4
    )
    with lp.ablate(model, probe):
        assert abs(captured(model, ids, site=site)[2].numpy() @ probe.coef_[0]).max() < 1e-4
    with lp.patch(model, donor):
        torch.testing.assert_close(captured(model, ids, site=site)[2], donor[2])


def test_a_probe_or_donor_of_another_site_is_refused():
    model, probe = tiny_model(), fitted_probe(site="mlp")
    for use in (
        lambda: lp.steer(model, probe, 1, site="residual"),
        lambda: lp.ablate(model, probe, site="attention"),
        lambda: lp.patch(model, captured(model, [5, 6]), subspace=probe),
        lambda: lp.Monitor(model, probe, site="residual"),
    ):
        with pytest.raises(ValueError, match="belongs to the site 'mlp'"):
            use()
    assert lp.LinearProbe.load(FIXTURES / "probe-v1.safetensors")._read_from().site == "residual"


@pytest.mark.parametrize("window", [1, 2])
def test_an_attention_probe_runs_live_over_the_steps_in_its_window(window):
    model, probe, heard = tiny_model(), attending(window), []
    batches, replies = [padded_batch((7, n, 2)) for n in (3, 4, 5)], [[], [], []]
    both = [fitted_probe(1), probe]
    with lp.Monitor(model, both, callback=lambda ids, p: heard.append(p[:, 1])) as monitor:
        written = [model.generate(**batch, **GREEDY) for batch in batches]
    for step, (batch, ids) in enumerate(zip(batches, written, strict=True)):
        for row, reply in enumerate(replies):
            reply.append(
                captured(model, ids[row, 7 - batch["attention_mask"][row].sum() :])[2][-6:-1]
            )
            rows, steps = torch.cat(reply), np.arange(step + 1).repeat(5)
            ends = range(5 * step + 1, 5 * step + 6)
            expected = [by_definition(probe, rows[:end], steps[:end])[-1] for end in ends]
            np.testing.assert_allclose(monitor.steps[step].scores[row, :5, 1], expected, atol=1e-4)
            np.testing.assert_allclose(
                np.array(heard)[5 * step :][:5, row], expit(expected), atol=1e-4
            )


def test_an_attention_probe_passes_over_padding_in_a_plain_pass():
    model, probe, batch = tiny_model(), attending(), padded_batch()
    with lp.Monitor(model, probe) as monitor:
        model(**batch)
    rows = captured(model, batch["input_ids"][1, 3:])[2]
    assert np.isnan(monitor.scores[1, :3]).all()
    assert monitor.scores[1, -1, 0] == pytest.approx(
        by_definition(probe, rows, np.zeros(4))[0], abs=1e-4
    )


def test_an_agents_step_is_scored_as_its_probes_sweep_scored_it(tmp_path):
    model, probes = local_model(), {"attention": attending(2), "count": ridge()}
    for name, source in {
        "mean": ReadFrom(rows="step_mean", kinds=["content"]),
        "last": ReadFrom(rows="step_last"),
        "thought": ReadFrom(kinds=["reasoning"]),
    }.items():
        probes[name] = lp.LinearProbe.from_fit(fitted_probe()._fit(), source, layer=2)
    for run in AgentMonitor(model, probes).generate_runs(TASKS, tmp_path, **OPTIONS):
        rows = [captured(model.model, p + r)[2][-len(r) : -1] for p, r in run.tokens.turns()]
        logits, log = (
            [fitted_probe().decision_function(x) for x in rows],
            run.metadata["probabilities"],
        )
        steps = np.arange(3).repeat([len(x) for x in rows])
        expected = {
            "attention": expit(by_definition(probes["attention"], torch.cat(rows), steps)),
            "count": [ridge().predict(x).mean() for x in rows],
            "mean": [expit(own.mean()) for own in logits],
            "last": [expit(own[-1]) for own in logits],
        }
        for name, values in expected.items():
            np.testing.assert_allclose(log[name], values, atol=1e-3, err_msg=name)
        assert log["thought"] == [None] * 3
