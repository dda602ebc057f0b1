"""Runs of SmolLM2 behind a real llama.cpp server, checked against the model in transformers."""

import dataclasses
import subprocess
import sys

import pytest
import torch

import latentprog as lp
from latentprog.agents import Rewrite, Shell, generate_runs
from latentprog.demo import DEMO_MODEL
from tests.components import DEBIAN, PARTS, LlamaServer, need_podman

TASKS = lp.data.repair_tasks()[:2]
ANY_REPLY = {"action_regex": r"\A(.?)"}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT", "1")
    with LlamaServer() as server:
        yield server


def generate(server, out, tasks=TASKS, arguments=(), **options):
    from minisweagent.models import get_model

    given = {
        "api_base": server.url,
        "api_key": "none",
        "max_tokens": 16,
        "seed": 0,
        "num_retries": 0,
    }
    config = {"model_class": "litellm_textbased", "cost_tracking": "ignore_errors", **ANY_REPLY}
    model = get_model("openai/smol", config | {"model_kwargs": given | dict(arguments)})
    options = {"actions": Rewrite(), "max_steps": 2, "workers": 2, "progress": False} | options
    return generate_runs(model, tasks, out, **options)


def test_the_kept_ids_are_those_that_the_server_read_and_wrote(server, tmp_path):
    tasks = [TASKS[0], dataclasses.replace(TASKS[1], prompt="Repeat: 漢字 漢字")]
    actions = Shell(system_template="Repeat the text.", instance_template="{{task}}")
    runs = generate(server, tmp_path / "runs", tasks, actions=actions, n_rollouts=2)
    model, tokenizer = lp.recording.load_model(DEMO_MODEL), lp.recording.load_tokenizer(DEMO_MODEL)
    n_unlisted = 0
    for run in runs:
        starts = [n for n, message in enumerate(run.messages) if message.role == "assistant"]
        for start, (prompt, reply), step in zip(
            starts, run.tokens.turns(), run.tokens.steps, strict=True
        ):
            chat = [{"role": m.role, "content": m.content} for m in run.messages[:start]]
            assert (
                prompt == tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
            )
            said = tokenizer.decode(reply, skip_special_tokens=True)
            assert said.strip("\ufffd \n") == run.messages[start].content.strip("\ufffd \n")
            with torch.no_grad():
                logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            true = logits.log_softmax(-1)[range(len(reply)), reply].tolist()
            assert all(
                b is None or abs(a - b) < 0.1 for a, b in zip(true, step.logprobs, strict=True)
            )
            n_unlisted += step.logprobs.count(None)
    assert n_unlisted  # So some character spanned tokens, whose ids the chat answer lacks.
    assert len({run.steps[0].content for run in runs}) > len(tasks)  # Rollouts differ.

    store = lp.ActivationRecorder(model, tokenizer, [1]).record(
        runs, tmp_path / "s", progress=False
    )
    assert {store.info(run.id).rendering for run in runs} == {"sampled"}


def test_a_full_context_ends_a_run(server, tmp_path):
    actions = Rewrite(observation_template="many words " * 400)
    [run] = generate(server, tmp_path, TASKS[:1], actions=actions)
    assert (run.exit_status, run.n_steps, len(run.tokens.steps)) == ("ContextWindowExceeded", 1, 1)


def test_a_server_that_dies_or_is_slow_loses_no_finished_run(server, tmp_path):
    def kill_in_the_second_task(run):
        if run.task_id == TASKS[1].id:
            server.kill()

    with pytest.raises(Exception, match="Connection"):
        generate(server, tmp_path, workers=1, on_step=kill_in_the_second_task)
    (finished,) = tmp_path.iterdir()
    before = finished.read_bytes()
    server.start()
    with pytest.raises(Exception, match=r"(?i)time"):
        generate(server, tmp_path, arguments={"timeout": 0.02})
    assert all(run.tokens for run in generate(server, tmp_path))
    assert (finished.read_bytes(), len(list(tmp_path.iterdir()))) == (before, 2)


def test_the_example_goes_from_a_server_and_containers_to_a_report(server, tmp_path):
    need_podman()
    options = [
        "--url",
        server.url,
        "--image",
        DEBIAN,
        "--tasks",
        "6",
        "--rollouts",
        "2",
        "--steps",
        "2",
    ]
    script = PARTS.parent / "examples/served_study.py"
    done = subprocess.run(
        [sys.executable, script, tmp_path, *options], capture_output=True, text=True
    )
    assert not done.returncode, done.stderr[-3000:]
    runs = lp.TrajectoryDataset.load(tmp_path / "labelled.jsonl.gz")
    store = lp.ActivationStore.open(tmp_path / "activations")
    assert len(runs) == len(store) == 12
    assert all(version.tests for run in runs for version in run.versions)
    assert {store.info(run.id).rendering for run in runs if run.n_steps} == {"sampled"}
    assert "well_formedness" in (tmp_path / "report.html").read_text()
