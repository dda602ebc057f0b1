import numpy as np
import pytest
from scipy.special import expit

import latentprog as lp
from latentprog.agents import Rewrite, generate_runs
from latentprog.interventions import AgentMonitor, StopRule
from tests.interventions.samples import attachments, fitted_probe, local_model, recorded_scores

TASKS = lp.data.repair_tasks()[:2]
OPTIONS = {"actions": Rewrite(), "max_steps": 3, "progress": False}


def recorded_log(model, probe, run):
    turns = [(prompt + reply, len(reply)) for prompt, reply in run.tokens.turns()]
    return [expit(recorded_scores(model, probe, ids)[-n:-1]).mean() for ids, n in turns]


def test_each_run_of_a_batch_stores_the_probabilities_that_recording_gives(tmp_path):
    model, probes = local_model(), {"early": fitted_probe(1), "late": fitted_probe(4, seed=1)}
    before = attachments(model.model)
    AgentMonitor(model, probes).generate_runs(TASKS, tmp_path, n_rollouts=2, **OPTIONS)
    assert attachments(model.model) == before
    for run in lp.TrajectoryDataset.load(tmp_path):
        for name, probe in probes.items():
            expected = recorded_log(model.model, probe, run)
            np.testing.assert_allclose(run.metadata["probabilities"][name], expected, atol=1e-4)


def test_a_rule_ends_the_run_after_the_users_callback_has_seen_the_step(tmp_path):
    seen = []
    monitor = AgentMonitor(
        local_model(), fitted_probe(property="solved"), stop=StopRule("solved", 1.0, 1)
    )
    [run] = monitor.generate_runs(
        TASKS[:1],
        tmp_path,
        on_step=lambda run: seen.append(len(run.metadata["probabilities"]["solved"])),
        **OPTIONS,
    )
    assert (run.n_steps, run.exit_status, seen) == (2, "StoppedByMonitor", [1, 2])


def test_a_reply_of_one_token_has_no_probability_and_stops_nothing(tmp_path):
    monitor = AgentMonitor(
        local_model(max_new_tokens=1), {"p": fitted_probe()}, stop=StopRule("p", 1.0, 0)
    )
    [run] = monitor.generate_runs(TASKS[:1], tmp_path, **OPTIONS)
    assert run.metadata["probabilities"] == {"p": [None] * 3}


def test_unmonitored_runs_are_not_passed_off_as_monitored(tmp_path):
    model = local_model()
    generate_runs(model, TASKS[:1], tmp_path, **OPTIONS)
    with pytest.raises(ValueError, match="without these probes"):
        AgentMonitor(model, fitted_probe()).generate_runs(TASKS[:1], tmp_path, **OPTIONS)


def test_an_agent_is_steered_at_exactly_its_generated_tokens(tmp_path):
    model, probe = local_model(), fitted_probe(4)
    later = fitted_probe(4, seed=1)
    with lp.steer(model, probe, 0.5, layer=2, positions="generated"):
        runs = AgentMonitor(model, {"p": later}).generate_runs(
            TASKS, tmp_path, **OPTIONS | {"max_steps": 1}
        )
    for run in runs:
        [(prompt, _)] = run.tokens.turns()
        with lp.steer(model.model, probe, 0.5, layer=2, positions=slice(len(prompt), None)):
            expected = recorded_log(model.model, later, run)
        np.testing.assert_allclose(run.metadata["probabilities"]["p"], expected, atol=1e-5)
