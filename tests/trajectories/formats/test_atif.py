from latentprog.trajectories import Message, ToolCall
from tests.trajectories.samples import load_one


def test_text_that_a_converter_made_up_is_dropped(tmp_path):
    call = {"tool_call_id": "c", "function_name": "Bash", "arguments": {"command": "ls"}}
    steps = [
        {"source": "user", "message": "Fix it."},
        {"source": "agent", "message": "Look.", "reasoning_content": "R"},
        {"source": "agent", "message": "Executed Bash c", "reasoning_content": "R"}
        | {"tool_calls": [call], "observation": {"results": [{"content": "a.py"}]}},
    ]
    run = load_one(tmp_path, {"schema_version": "ATIF-v1.2", "steps": steps})
    assert run.messages[1:] == (
        Message("assistant", "Look.", "R"),
        Message("assistant", tool_calls=(ToolCall("Bash", {"command": "ls"}, "c", command="ls"),)),
        Message("tool", "a.py", tool_call_id="c"),
    )


def atif(tmp_path, *steps):
    return load_one(tmp_path, {"schema_version": "ATIF-v1.7", "steps": steps})


def test_copied_calls_and_later_system_text_are_context(tmp_path):
    call = {"tool_call_id": "c", "function_name": "f", "arguments": {}}
    copied = {"source": "agent", "message": "Old.", "tool_calls": [call], "is_copied_context": True}
    run = atif(
        tmp_path,
        {"source": "system", "message": "S"},
        copied | {"observation": {"results": [{"content": "a.py"}]}},
        {"source": "agent", "message": "Side.", "extra": {"is_sidechain": True}},
        {"source": "system", "message": "Be quick."},
        {"source": "agent", "message": "New."},
    )
    assert [(message.role, message.content) for message in run.messages] == [
        ("system", "S"),
        ("user", 'Old.\n{"name": "f", "arguments": {}}'),
        ("user", "a.py"),
        ("user", "Be quick."),
        ("assistant", "New."),
    ]


def test_token_ids_are_kept_only_if_they_are_whole(tmp_path):
    def step(prompt, reply, **others):
        metrics = {"prompt_token_ids": prompt, "completion_token_ids": reply, **others}
        return {"source": "agent", "message": "", "metrics": metrics}

    first = step([1], [2], logprobs=[-0.5])
    tokens = atif(tmp_path, first, step([1, 2, 3], [4], prompt_tokens=3)).tokens
    assert list(tokens.turns()) == [([1], [2]), ([1, 2, 3], [4])]
    assert [each.logprobs for each in tokens.steps] == [[-0.5], None]
    for second in (step(None, None), step([3], [4], prompt_tokens=3)):
        run = atif(tmp_path, first, second)
        assert (run.tokens, run.metadata["omitted"]) == (None, {"incomplete token ids": 1})
