"""The mistakes of a first day: each is refused at the call, in words that say what to pass."""

import numpy as np
import pytest
import transformers

import latentprog as lp
from latentprog.agents import LocalModel, Rewrite, generate_runs
from latentprog.labeling import Files, Limits, label_runs, replay_runs
from tests.recording.tiny import tiny_model, tiny_run, tiny_tokenizer

SOURCE = Files({"a.py": ""})
TASK = lp.Task("last", SOURCE, prompt="Fix it.")

MISTAKES = {
    "lp.TrajectoryDataset('runs/')": r"TrajectoryDataset.load\(path\)` gives, not 'runs/'",
    "lp.TrajectoryDataset([{'messages': []}])": "one of them is of type dict",
    "lp.TrajectoryDataset.load(['a', 'b'])": "one file or folder, not of type list",
    "lp.Trajectory('a', messages=[{'role': 'user'}])": r"Message\(role, content\)",
    "lp.Trajectory.from_labels('a', labels=[0, 1])": "labels must be a mapping",
    "runs.with_labels('solved', [1])": "a function of a run, or a mapping from run ids",
    "lp.Task('t', SOURCE, test_command=['pytest'])": "test_command of task 't' must be one string",
    "lp.Task('t', SOURCE, env={'N': 1})": r"env\['N'\] of task 't' must be a string, not 1",
    "Limits(test_seconds='60')": "Limits.test_seconds must be a number, not '60'",
    "label_runs(runs, TASK)": "tasks must be .* Put it in a list",
    "label_runs(runs, {'last': TASK})": "list of Task objects, not of type dict",
    "label_runs(runs, [TASK], workers='2')": "workers must be an int of at least 1, not '2'",
    "replay_runs([TASK], runs)": "runs must be .* one of them is of type Task",
    "replay_runs(runs, [TASK], workers=0)": "workers must be an int of at least 1, not 0",
    "LocalModel(model, tokenizer, max_new_tokens='5')": "max_new_tokens must be an int",
    "LocalModel(model, tokenizer, temperature='1')": "temperature must be a number",
    "LocalModel(model, tokenizer, stop=['END'])": "one regular expression",
    "generate_runs(agent, ['Fix it.'], 'out')": "one of them is 'Fix it.'",
    "generate_runs(agent, [TASK], 'out', n_rollouts='2')": "n_rollouts must be an int",
    "generate_runs(agent, [TASK], 'out', actions=Rewrite)": "not the class Rewrite itself",
    "lp.ActivationRecorder(model, [1, 2])": r"Pass layers=\[1, 2\]",
    "lp.ActivationRecorder(model, layers='all')": r"Layers \['all'\]",
    "lp.ActivationRecorder('gpt2', dtype='bf16')": "such as \"bfloat16\", not 'bf16'",
    "recorder.capture('def f')": r"tokenizer.encode\(text\)",
    "recorder.capture(tokenizer('def f'))": r"tokenizer.encode\(text\)",
    "recorder.record(runs[0], 'out')": "runs must be .* Put it in a list",
    "recorder.record(runs, 'out', max_tokens='500')": "max_tokens must be an int",
    "lp.ActivationStore.open('out')": "there is no such folder",
    "lp.ActivationStore.create(store.path / 'store.json')": "is a file, and a store is a folder",
    "lp.ActivationStore.create('out', strid=5)": "strid",
    "runs[0].replace(task=3)": "unexpected keyword argument 'task'",
    "store.rows(runs[0], 1)": "such as `run.id`, not of type Trajectory",
    "lp.HorizonSweep(1.5)": "k_max must be an int of at least 0, not 1.5",
    "lp.HorizonSweep(folds='3')": "folds must be an int of at least 2, not '3'",
    "lp.HorizonSweep(layers='12')": "layer must be an int of at least 0, not '12'",
    "lp.HorizonSweep(baselines=['position'])": "baselines must be True or False",
    "lp.HorizonSweep().run(runs, store)": "store must be .* not of type TrajectoryDataset",
    "lp.HorizonSweep().run('activations/', runs)": r"ActivationStore.open\(path\)",
    "lp.latent_trajectory(store, 'last/0', 1)": "run must be one Trajectory",
    "lp.HorizonResult.load('out')": "There is no .* file at .*out",
    "lp.LinearProbe.load(store.path)": "is a folder",
    "runs.with_outcomes([True])": "a file, a DataFrame or a mapping from ids, not of type list",
    "lp.plots.matched_auc(['a', 'b'])": "or a dict of them by name, not of type list",
    "lp.plots.auc_by_layer('results/')": "must be a HorizonResult",
    "lp.interventions.best_of_n('results/')": "result must be the HorizonResult",
    "lp.ProgramCorpus('programs.jsonl')": r"ProgramCorpus.load\(path\)",
    "lp.steer(model, [1.0], '4', layer=1)": "strength must be a number, not '4'",
    "lp.Monitor('gpt2', [])": "load_model` loads one",
}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    recorder = lp.ActivationRecorder(model, tokenizer, layers=[1])
    imported = (Limits, LocalModel, Rewrite, generate_runs, label_runs, replay_runs)
    return {each.__name__: each for each in imported} | {
        "lp": lp,
        "SOURCE": SOURCE,
        "TASK": TASK,
        "model": model,
        "tokenizer": tokenizer,
        "recorder": recorder,
        "agent": LocalModel(model, tokenizer),
        "runs": lp.data.demo_runs()[:1],
        "store": recorder.record([tiny_run()], tmp_path_factory.mktemp("store"), progress=False),
    }


@pytest.mark.parametrize("call", MISTAKES)
def test_a_mistake_is_named_and_writes_nothing(call, session, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError, OSError), match=MISTAKES[call]):
        eval(call, session)
    assert not list(tmp_path.iterdir())


def test_whole_numbers_may_be_numpys_and_one_may_stand_for_a_list(session, tmp_path):
    recorder = session["recorder"]
    store = recorder.record([tiny_run()], tmp_path, np.int64(2), max_tokens=1e3, progress=False)
    assert store.stride == 2
    assert recorder.capture([1, 2, 3], -1)[1].equal(recorder.capture([1, 2, 3], [-1])[1])
    assert lp.HorizonSweep(layers=12).settings.layers == (12,)
    assert lp.HorizonSweep(layers=np.array([2, 1])).settings.layers == (1, 2)


def test_an_agents_tokenizer_may_be_named(session, tmp_path):
    session["tokenizer"].save_pretrained(tmp_path)
    agent = LocalModel(session["model"], tmp_path)
    assert agent.vocabulary_hash == session["agent"].vocabulary_hash


def test_a_model_that_cannot_be_loaded_is_named(tmp_path):
    transformers.DistilBertConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"a distilbert model.* Choose one that generates text"):
        lp.ActivationRecorder(tmp_path)
    with pytest.raises(OSError, match="Cannot load the model 'models/mine/final'"):
        lp.ActivationRecorder("models/mine/final")


def test_a_property_of_versions_says_when_there_are_none(caplog):
    runs = lp.TrajectoryDataset([tiny_run()]).with_property("edited", lambda version, e0: True)
    assert np.isnan(runs[0].labels("edited")).all()
    assert "No run holds program versions" in caplog.text
