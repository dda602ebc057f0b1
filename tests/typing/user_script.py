"""A user's script, for type checkers only: `mypy tests/typing`, or `pyright tests/typing`.

Each `assert_type` fails if a type is lost. Each ignored line is a mistake that a checker must
catch: an ignore that is not needed is an error too.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from pathlib import Path
from typing import Any, assert_type

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

import latentprog as lp
from latentprog.agents import LocalModel, Rewrite, generate_runs
from latentprog.equivalence import Embeddings
from latentprog.interventions import SteeringResult, steering_experiment
from latentprog.recording import load_model, load_tokenizer


def horizons(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    runs = assert_type(lp.TrajectoryDataset.load("runs/"), lp.TrajectoryDataset)
    assert_type(runs[0].steps[0].tool_calls[0].command, str | None)
    assert_type(runs[:2].with_outcomes(Path("outcomes.csv")).summary(), pd.DataFrame)
    assert_type(runs["a"].labels("solved"), np.ndarray)
    recorder = lp.ActivationRecorder(model, tokenizer, layers=[8, 16])
    assert_type(recorder.capture([1, 2, 3], [-1]), dict[int, Tensor])
    store = assert_type(recorder.record(runs, "activations/", stride=5), lp.ActivationStore)
    result = assert_type(lp.HorizonSweep(k_max=15).run(store, runs), lp.HorizonResult)
    assert_type(result.horizon("solved").matched, int | None)
    assert_type(result.horizon("solved").controlled, int | None)
    assert_type(result.probe("solved", k=0), lp.LinearProbe | Any)
    guess = lp.horizon.Baseline("guess", lambda run: [len(step.content) for step in run.steps])
    other = lp.HorizonSweep(baselines=[guess], probe=lp.MeanDifferenceProbe()).run(store, runs)
    assert_type(result.compare(other).to_frame(), pd.DataFrame)
    assert_type(result.by_step("resolved").plot(), Figure)
    assert_type(result.transfer(store, runs, folds=5).plot(), Figure)
    assert_type(lp.plots.matched_auc({"ours": result}), Figure)
    assert_type(result.report("report.html"), Path)

    lp.ActivationRecorder(3)  # type: ignore[arg-type]
    runs[0].labels("solved", timing="later")  # type: ignore[arg-type]


def estimators(x: np.ndarray, y: Tensor) -> None:
    probe = assert_type(lp.LinearProbe(l2=[1e-3, 1]).fit(x, y), lp.LinearProbe)
    assert_type(probe.coef_, np.ndarray)
    assert_type(probe.score_std_, np.ndarray)
    assert_type(probe.predict_proba(x), np.ndarray)
    assert_type(lp.ContrastiveProbe(dim=128).fit(x, y, tasks=["a"]).transform(x), np.ndarray)
    assert_type(lp.ContrastivePCA(32, alpha=1.0).fit(x, y).components_, np.ndarray)
    assert_type(lp.metrics.cka(x, y), float)
    assert_type(lp.metrics.TaskBootstrap(["a"]).auc(y, x), lp.metrics.Estimate)

    lp.LinearProbe(solver="adam")  # type: ignore[arg-type]


def equivalence(x: np.ndarray) -> None:
    recorder, corpus = lp.ActivationRecorder("a/model"), lp.ProgramCorpus.builtin()
    embeddings = assert_type(recorder.embed(corpus, progress=False), Embeddings)
    assert_type(Embeddings(x, [("sort", "merge", 1, "rust")], range(3)).keys[0].task, str)
    study = lp.EquivalenceStudy(held_out_language="rust").run(embeddings)
    assert_type(study.headline().value, float)
    assert_type(study.probe(), lp.ContrastiveProbe)

    recorder.embed(corpus, prompt="{source}")  # type: ignore[call-arg]
    study.plot_map("mds")  # type: ignore[arg-type]


def acting(result: lp.HorizonResult, x: np.ndarray) -> None:
    model = assert_type(load_model("a/model"), PreTrainedModel)
    tokenizer = assert_type(load_tokenizer("a/model"), PreTrainedTokenizerBase)
    probe, agent = result.probe("solved"), LocalModel(model, tokenizer)
    donor = lp.ActivationRecorder(model).capture([1, 2])
    with lp.steer(agent, probe, 4.0), lp.ablate(model, x, layer=2), lp.patch(model, donor):
        runs = generate_runs(agent, lp.data.repair_tasks(), "runs/")
    with lp.Monitor(model, {"solved": probe}) as monitor:
        assert_type(monitor.steps[0].probabilities, np.ndarray)
    assert_type(lp.labeling.label_runs(runs, []), lp.TrajectoryDataset)
    assert_type(steering_experiment(agent, result, [], "out/", actions=Rewrite()), SteeringResult)

    lp.steer("a/model", probe, 4.0)  # type: ignore[arg-type]
    lp.steer(model, result, 4.0)  # type: ignore[arg-type]
    lp.Monitor(agent, probe)  # type: ignore[arg-type]
