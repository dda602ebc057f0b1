"""The steering experiment, in real sandboxes, on a model whose causal direction is known."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import latentprog as lp
from latentprog.agents import LocalModel, Rewrite
from latentprog.interventions import SteeringResult, steering_experiment
from latentprog.labeling import Files
from latentprog.recording import ResidualStream
from tests.interventions.planted import (
    LAYER,
    WIDTH,
    planted_model,
    planted_probes,
    planted_tokenizer,
)

OPTIONS = {"actions": Rewrite(), "max_steps": 1, "progress": False}


def planted_agent():
    """It writes `return +1` or `return +0`."""
    prefix = "```\ndef f(): return "
    return LocalModel(planted_model(), planted_tokenizer(), reply_prefix=prefix, max_new_tokens=2)


def planted_tasks(count):
    task = lp.data.repair_tasks()[0]
    files = {"solution.py": "def f(): return 2\n", "tests/cases.txt": "f() == 1\n"}
    source = Files(dict(task.source.files) | files)
    return [dataclasses.replace(task, id=f"group/task{i}", source=source) for i in range(count)]


def test_the_causal_direction_is_told_from_the_unused_one(tmp_path):
    agent, tables = planted_agent(), []
    for i, probe in enumerate(planted_probes(agent.model)):
        result = steering_experiment(
            agent, probe, planted_tasks(16), tmp_path / str(i), strengths=[4], **OPTIONS
        )
        tables.append(result.to_frame().set_index("property").loc["full_correctness"])
    causal, unused = tables
    assert causal["unsteered"] + causal["probe"] == 1
    assert causal["probe_low"] > 0 and causal["difference_low"] > 0
    assert abs(unused["probe"]) < 0.1 and unused["difference_low"] <= 0 <= unused["difference_high"]
    assert repr(SteeringResult.load(tmp_path / "1")) == repr(result)
    assert len(result.plot().axes) == 4


def sweep(path, model, folds):
    """Probes that differ from fold to fold, since their rows are noise."""
    generator = np.random.default_rng(0)
    store = lp.ActivationStore.create(path, model_fingerprint=ResidualStream(model).fingerprint)
    runs = [
        lp.Trajectory.from_labels(task.id, task_id=task.id, labels={"solved": [0, 1] * 4})
        for task in planted_tasks(6)
    ]
    for run in runs:
        store.add(run.id, {n: generator.normal(size=(8, WIDTH)) for n in (1, 2)}, steps=range(8))
    sweep = lp.HorizonSweep(k_max=0, folds=folds, baselines=False, matched=False, resamples=10)
    return sweep.run(store, lp.TrajectoryDataset(runs), progress=False)


def test_each_task_gets_a_probe_that_never_saw_it_and_a_control_of_the_same_norm(tmp_path):
    agent, shifts = planted_agent(), {}
    result = sweep(tmp_path / "store", agent.model, folds=3)
    plus = agent.model.model.embed_tokens.weight[agent.encode("+")[0]]

    def note(norm, args):
        for run, written, state in zip(agent.writing, agent.written, args[0], strict=False):
            if written:
                shifts.setdefault(run, []).append((state[0] - plus).numpy())

    agent.model.model.norm.register_forward_pre_hook(note)
    arguments = agent, result, planted_tasks(6), tmp_path / "out"
    first = steering_experiment(*arguments, name="solved", strengths=[-3], **OPTIONS)
    for number, fold in enumerate(result.split):
        probe = result.probe("solved", fold=number)
        for task in fold.test:
            none, along, random = shifts[f"{task}/0"]
            assert not none.any()
            assert along @ probe.coef_[0] == pytest.approx(-3 * probe.score_std_[0], rel=1e-3)
            assert np.linalg.norm(random) == pytest.approx(np.linalg.norm(along), rel=1e-3)
    assert np.linalg.matrix_rank([own[2] for own in shifts.values()], tol=0.01) == 6

    shifts.clear()
    again = steering_experiment(*arguments, name="solved", strengths=[-3], **OPTIONS)
    assert not shifts and again.observations.equals(first.observations)
    with pytest.raises(ValueError, match="seed is 0 there, but 1 here"):
        steering_experiment(*arguments, name="solved", seed=1, **OPTIONS)


def test_tasks_that_the_probe_saw_are_never_run(tmp_path):
    agent, options = planted_agent(), OPTIONS | {"name": "solved", "strengths": [1], "layer": LAYER}
    result, tasks = sweep(tmp_path / "store", agent.model, folds=None), planted_tasks(7)
    found = steering_experiment(agent, result, tasks, tmp_path / "out", **options)
    assert set(found.observations["task"]) == {*result.split[0].test, "group/task6"}
    seen = [task for task in tasks if task.id in result.split[0].validation]
    with pytest.raises(ValueError, match="every one of these tasks"):
        steering_experiment(agent, result, seen, tmp_path / "seen", **options)


def test_version_1_opens():
    result = SteeringResult.load(Path(__file__).parents[1] / "fixtures" / "experiment-v1")
    assert result.to_frame().set_index("property").loc["full_correctness", "probe"] == 0.5


@pytest.mark.parametrize("option", [{"shard": (0, 2)}, {"cluster": None}, {"rollouts": 2}])
def test_an_option_that_would_split_the_experiment_is_refused_before_any_work(tmp_path, option):
    agent = planted_agent()
    probe, _ = planted_probes(agent.model)
    with pytest.raises(TypeError, match=f"takes no '{next(iter(option))}'.*n_rollouts"):
        steering_experiment(agent, probe, planted_tasks(2), tmp_path, **option)
    assert not list(tmp_path.iterdir())
