"""Small runs, and files in each agent's format."""

import gzip
import json

from latentprog.trajectories import (
    Message,
    ProgramVersion,
    RecordedTokens,
    StepTokens,
    TestResults,
    ToolCall,
    Trajectory,
    TrajectoryDataset,
)
from latentprog.trajectories.tokens import common_prefix_length

load = TrajectoryDataset.load

IMAGE = {"type": "image", "source": {"type": "base64", "data": ""}}


def write(path, *values):
    """One value as an indented document, or several as lines; gzipped if the name says so."""
    indent = 1 if len(values) == 1 and ".jsonl" not in path.name else None
    raw = "".join(json.dumps(value, indent=indent) + "\n" for value in values).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)
    return path


def load_one(tmp_path, value, name="run.json"):
    (run,) = load(write(tmp_path / name, value))
    return run


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def chat(reply="Done.", task="t1"):
    return {"instance_id": task, "messages": [said("user", "Fix it."), said("assistant", reply)]}


def plain(labels):
    """Labels as a list, with None for unknown, so that `==` compares them."""
    return [None if value != value else int(value) for value in labels]


def everything(run):
    labels = {name: plain(run.labels(name)) for name in run.properties}
    fields = (run.id, run.task_id, run.n_steps, run.exit_status, run.model, run.metadata)
    return fields, labels, run.contents


def full_run(id="task-1/0"):
    """A run that uses every field. tests/fixtures/runs-v1.jsonl holds it."""
    calls = (
        ToolCall("bash", {"timeout": 5, "command": "ls"}, "c1", False, "ls", 0),
        ToolCall("edit", "{not json", inline=True),
    )
    return Trajectory(
        id,
        task_id="task-1",
        messages=[
            Message("system", "Be brief."),
            Message("user", "Répare ✅\r\n\u2028"),
            Message("assistant", "", "Look first.", calls),
            Message("tool", "cut inside an emoji: \ud83d", tool_call_id="c1"),
            Message("assistant", "Fixed."),
            Message("assistant", "Bye."),
        ],
        tools=[{"type": "function", "function": {"name": "bash"}}],
        tokens=RecordedTokens(
            (StepTokens(0, [1, 2], [3]), StepTokens(2, [4], [5, 6]), StepTokens(5, [], [7])),
            "some/tokenizer",
            "0123456789abcdef",
            "rendered",
        ),
        versions=[
            ProgramVersion(-1, "", True, TestResults(("a",), ("b",), ("c",), False)),
            ProgramVersion(0, "diff 1", error="The patch did not apply."),
            ProgramVersion(
                1, "diff 2", True, TestResults(("a", "b"), (), ("c",)), None, {"x": True}
            ),
        ],
        labels={"resolved": True, "stuck": [0, None, 1]},
        exit_status="Submitted",
        model="some/model",
        metadata={"seed": 3, "environment": {"cwd": "/testbed"}},
    )


def compact_turns(turns):
    """Store each step's prompt and reply without repeats. `RecordedTokens.turns` undoes it."""
    steps = []
    sequence = []
    for prompt, generated in turns:
        kept = common_prefix_length(sequence, prompt)
        steps.append(StepTokens(kept, prompt[kept:], generated))
        sequence = prompt + generated
    return tuple(steps)
