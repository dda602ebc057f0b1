"""Runs through litellm, against a scripted OpenAI-compatible server on loopback."""

import json
import threading
from dataclasses import astuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import latentprog as lp
from latentprog.agents import Rewrite, generate_runs
from latentprog.trajectories.formats.mini_swe_agent import to_trajectory

TASKS = lp.data.repair_tasks()[:2]
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
FIX = "sed -i 's/\\[0\\]/[-1]/' solution.py"
KEY = "not-a-real-key"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        status, body = self.server.answer(request)
        payload = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    def do_GET(self):
        self.send_response(200 if self.server.owner else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"owned_by": self.server.owner}]}).encode())

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    """Answers a conversation's n-th request with `script[n]`: text, commands, or an HTTP error."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.script, self.refuses = [], [], None
        self.owner, self.amend = None, lambda request, response: response

    def answer(self, request):
        messages = request["messages"]
        if self.refuses and self.refuses in messages[1]["content"]:
            return 404, {"error": {"message": "The model is not loaded."}}
        reply = self.script[
            sum(m["role"] in ("user", "assistant") for m in messages[2:]) // self.turn
        ]
        if isinstance(reply, dict):
            return 400, {"error": reply}
        message = {"role": "assistant", "content": reply}
        if isinstance(reply, list):
            functions = [{"name": "bash", "arguments": json.dumps({"command": c})} for c in reply]
            calls = [
                {"id": f"call{len(messages)}-{i}", "type": "function", "function": function}
                for i, function in enumerate(functions)
            ]
            message |= {"content": None, "tool_calls": calls}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        response = {"id": "1", "object": "chat.completion", "model": "m", "choices": [choice]}
        return 200, self.amend(request, response)

    def model(self, model_class="litellm", provider="hosted_vllm", **config):
        from minisweagent.models import get_model

        # A text model's turn is a reply and a user message; a tool's answer has another role.
        self.turn = 1 if model_class == "litellm" else 2
        address = f"http://127.0.0.1:{self.server_port}/v1"
        arguments = {"api_base": address, "api_key": KEY, "temperature": 0.7}
        config |= {"model_class": model_class, "cost_tracking": "ignore_errors"}
        return get_model(f"{provider}/scripted", config | {"model_kwargs": arguments})


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_each_steps_edits_become_a_version_unseen(server, tmp_path):
    server.script = [
        ["git status --short"],
        ["echo 'def (' > solution.py", "echo scratch > notes.txt"],
        "A malformed reply, which mini-swe-agent drops from the conversation.",
        ["git checkout -q solution.py; rm notes.txt"],
        [f"{FIX}; {SUBMIT}"],
    ]
    runs = generate_runs(server.model(), TASKS[:1], tmp_path, n_rollouts=2, progress=False)
    assert [run.id for run in runs] == ["last/0", "last/1"]
    for run in lp.labeling.label_runs(runs, TASKS, progress=False):
        assert (run.exit_status, run.edit_steps, run.tokens) == ("Submitted", (1, 2, 3), None)
        assert "+scratch" in run.versions[1].patch
        assert run.versions[2].patch == ""
        assert run.labels("well_formedness").tolist() == [1, 1, 0, 1]
        assert run.labels("full_correctness", "same_step").tolist() == [0, 0, 0, 1]
        assert json.loads(run.steps[0].output) == {"returncode": 0, "output": ""}
    assert "diff --git" not in json.dumps(server.requests)
    assert runs[0].metadata["generation"]["temperature"] == 0.7
    assert KEY not in repr([(run.metadata, astuple(run.contents)) for run in runs])


def test_only_missing_runs_are_made_after_a_failure(server, tmp_path):
    server.script, server.refuses = [[SUBMIT]], "first item"
    model = server.model()
    with pytest.raises(Exception, match="not loaded") as failure:
        generate_runs(model, TASKS, tmp_path, n_rollouts=2, progress=False)
    assert "2 of 4 finished" in failure.value.__notes__[-1]
    server.requests, server.refuses = [], None
    runs = generate_runs(model, TASKS, tmp_path, n_rollouts=3, progress=False)
    assert len(server.requests) == 4
    assert [run.id for run in runs] == [f"{task.id}/{n}" for task in TASKS for n in range(3)]
    assert len(lp.TrajectoryDataset.load(tmp_path, progress=False)) == 6


@pytest.mark.parametrize(
    "wording",
    [
        "This model's maximum context length is 8 tokens.",
        "Input length (9) exceeds model's maximum context length (8).",
        "The decoder prompt (length 9) is longer than the maximum model length of 8.",
        "The input (9 tokens) is longer than the model's context length (8 tokens).",
        "max_tokens must be at least 1, got -1.",
    ],
)
def test_a_run_that_outgrows_the_servers_context_is_kept(wording, server, tmp_path, monkeypatch):
    monkeypatch.setenv("MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT", "2")
    server.script = [[FIX], {"message": wording}]
    [run] = generate_runs(server.model(), TASKS[:1], tmp_path, progress=False)
    assert (run.exit_status, run.edit_steps) == ("ContextWindowExceeded", (0,))
    assert len(server.requests) == 2


def test_a_text_model_keeps_its_own_templates(server, tmp_path):
    server.script = [f"```mswea_bash_command\n{line}\n```" for line in ("echo hi", SUBMIT)]
    model = server.model("litellm_textbased", observation_template="Got {{output.output}}")
    [run] = generate_runs(model, TASKS[:1], tmp_path, progress=False)
    assert (run.steps[0].output, run.exit_status) == ("Got hi\n", "Submitted")


def test_a_served_model_can_rewrite(server, tmp_path):
    server.script = ["Here:\n```py\nlast = lambda x: x[-1]\n```\nUse it so:\n```\nlast([1])\n```"]
    model = server.model("litellm_textbased")
    before = model.config.model_dump()
    options = {"actions": Rewrite(), "max_steps": 1, "progress": False}
    [run] = generate_runs(model, TASKS[:1], tmp_path, **options)
    assert run.steps[0].output.startswith("All tests pass.")
    assert model.config.model_dump() == before
    with pytest.raises(ValueError, match="answers with tool calls"):
        generate_runs(server.model(), TASKS, tmp_path, **options)


def test_a_resume_follows_all_that_is_sent_but_not_how_it_travels(server, tmp_path):
    server.script = [[SUBMIT]]

    def generate(**arguments):
        model = server.model()
        model.config.model_kwargs |= arguments
        return generate_runs(model, TASKS[:1], tmp_path, progress=False)

    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    generate(extra_body=thinking)
    generate(extra_body=thinking, api_key="another", timeout=5, extra_headers={"a": "b"})
    for change in ({}, {"extra_body": {"min_p": 0.1}}, {"extra_body": thinking, "stop": ["x"]}):
        with pytest.raises(ValueError, match="other settings: requests"):
            generate(**change)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("provider", "owner"), [("hosted_vllm", None), ("openai", "vllm"), ("openai", "sglang")]
)
def test_a_run_keeps_the_ids_and_log_probabilities_of_its_steps(provider, owner, server, tmp_path):
    def with_ids(request, response):
        assert request["return_token_ids"] is request["logprobs"] is True
        count, (choice,) = len(request["messages"]), response["choices"]
        choice["logprobs"] = {"content": [{"token": "a", "logprob": -count, "top_logprobs": []}]}
        (choice if owner == "sglang" else response)["prompt_token_ids"] = list(range(count))
        choice["response_token_ids" if owner == "sglang" else "token_ids"] = [count]
        return response

    server.script, server.owner, server.amend = [[FIX], "Malformed.", [SUBMIT]], owner, with_ids
    generate_runs(server.model(provider=provider), TASKS[:1], tmp_path, progress=False)
    [run] = lp.TrajectoryDataset.load(tmp_path)
    assert list(run.tokens.turns()) == [([0, 1], [2]), ([0, 1, 2, 3, 4], [5])]
    assert [step.logprobs for step in run.tokens.steps] == [[-2], [-5]]


def test_a_real_vllm_response_keeps_its_ids_here_and_in_mini_swe_agents_files(
    server, shared, tmp_path
):
    real = json.loads((shared / "serving/vllm/responses.json").read_text())["turn2"]
    server.script, server.amend = ["unused"], lambda request, response: real
    model = server.model("litellm_textbased", action_regex="python(.*)")
    [run] = generate_runs(model, TASKS[:1], tmp_path, max_steps=1, progress=False)
    reply = model.query([{"role": "system", "content": ""}, {"role": "user", "content": ""}])
    loaded = to_trajectory({"trajectory_format": "mini-swe-agent-1.1", "messages": [reply]}, id="r")
    for each in (run, loaded):
        assert list(each.tokens.turns()) == [
            (real["prompt_token_ids"], real["choices"][0]["token_ids"])
        ]
        assert len(each.tokens.steps[0].logprobs) == 16


def test_ids_that_do_not_add_up_are_dropped_aloud(server, tmp_path, caplog):
    def short(request, response):
        response["choices"][0]["token_ids"] = [1]
        return response | {"prompt_token_ids": [0], "usage": {"completion_tokens": 2}}

    server.script, server.amend = [[SUBMIT]], short
    assert generate_runs(server.model(), TASKS[:1], tmp_path, progress=False)[0].tokens is None
    assert "step 0 of run 'last/0' are missing" in caplog.text


def test_another_server_gets_no_argument_that_it_may_refuse(server, tmp_path):
    server.script, server.owner = [[SUBMIT]], "someone"
    generate_runs(server.model(provider="openai"), TASKS[:1], tmp_path, progress=False)
    assert server.requests[0].keys() == {"messages", "model", "temperature", "tools"}


@pytest.mark.parametrize("given", [{"seed": 7}, {"extra_body": {"seed": 7}}])
def test_one_seed_gives_each_step_of_each_run_its_own(given, server, tmp_path):
    def seeds(name):
        model, server.requests = server.model(), []
        model.config.model_kwargs |= given
        generate_runs(model, TASKS, tmp_path / name, n_rollouts=2, progress=False)
        return {request["seed"] for request in server.requests}

    server.script = [[FIX], [SUBMIT]]
    assert len(first := seeds("a")) == 8
    assert seeds("b") == first
