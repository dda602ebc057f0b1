"""Runs through litellm, against a scripted OpenAI-compatible server on loopback."""

import json
import threading
from dataclasses import astuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import latentprog as lp
from latentprog.agents import Rewrite, generate_runs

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

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    """Answers a conversation's n-th request with `script[n]`: text, commands, or an HTTP error."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.script, self.refuses = [], [], None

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
        return 200, {"id": "1", "object": "chat.completion", "model": "m", "choices": [choice]}

    def model(self, model_class="litellm", **config):
        from minisweagent.models import get_model

        # A text model's turn is a reply and a user message; a tool's answer has another role.
        self.turn = 1 if model_class == "litellm" else 2
        address = f"http://127.0.0.1:{self.server_port}/v1"
        arguments = {"api_base": address, "api_key": KEY, "temperature": 0.7}
        config |= {"model_class": model_class, "cost_tracking": "ignore_errors"}
        return get_model("hosted_vllm/scripted", config | {"model_kwargs": arguments})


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


def test_a_run_that_outgrows_the_servers_context_is_kept(server, tmp_path):
    server.script = [[FIX], {"message": "This model's maximum context length is 8 tokens."}]
    [run] = generate_runs(server.model(), TASKS[:1], tmp_path, progress=False)
    assert (run.exit_status, run.edit_steps) == ("ContextWindowExceeded", (0,))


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
