from tests.trajectories.samples import load, write


def test_calls_of_one_response_are_one_step(tmp_path):
    calls = [
        {"id": id, "function": {"name": "execute_bash", "arguments": f'{{"command": "{id}"}}'}}
        for id in ("true", "false")
    ]
    response = {"id": "r", "choices": [{"message": {"content": "Both.", "tool_calls": calls}}]}
    history = [{"id": 0, "source": "user", "action": "message", "args": {"content": "Fix it."}}]
    history += [{"id": 1, "source": "user", "action": "recall", "args": {}}]
    for code, call in enumerate(calls):
        metadata = {"tool_call_id": call["id"], "model_response": response}
        shared = {"source": "agent", "tool_call_metadata": metadata}
        history.append({"id": 10 + code, "action": "run", "args": {}} | shared)
        result = {
            "observation": "run",
            "content": str(code),
            "extras": {"metadata": {"exit_code": code}},
        }
        history.append({"id": 20 + code, "cause": 10 + code} | result | shared)
    crashed = {"instance_id": "t1", "instruction": None, "history": None, "error": "No sandbox."}
    first, run = load(
        write(tmp_path / "output.jsonl", crashed, {"instance_id": "t2", "history": history})
    )
    assert (first.n_steps, first.metadata["error"]) == (0, "No sandbox.")
    (step,) = run.steps
    assert (run.task_id, run.prompt, step.content, step.output) == (
        "t2",
        "Fix it.",
        "Both.",
        "0\n1",
    )
    assert [(call.command, call.returncode) for call in step.tool_calls] == [
        ("true", 0),
        ("false", 1),
    ]


def test_sdk_events_keep_reasoning_once(shared):
    (run,) = load(shared / "trajectories/openhands/sdk-events.jsonl")
    step = run.steps[1]
    assert step.reasoning.startswith("Let me chain") and "Let me chain" not in step.content
    assert step.tool_calls[0].returncode == 1
