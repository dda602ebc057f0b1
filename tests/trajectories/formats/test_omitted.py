"""What the model saw or wrote is kept, or the loss is reported, whatever the format."""

import pytest

from tests.trajectories.samples import IMAGE, load, load_one, said

PARTS = [{"type": "text", "text": "A"}, IMAGE, {"type": "hologram"}]
CHAT = [said("user", PARTS), said("assistant", "a")]
SDK_MESSAGE = {"kind": "MessageEvent", "source": "user", "llm_message": CHAT[0]}
FILES = {
    "messages": {"messages": CHAT},
    "conversations": {"conversations": CHAT},
    "responses": {"input": [CHAT[0], {"type": "reasoning", "summary": []}]},
    "inspect": {"id": 1, "epoch": 1, "target": "", "messages": CHAT},
    "mini-swe-agent-v1": {"trajectory_format": "mini-swe-agent-1", "messages": CHAT},
    "mini-swe-agent-v2": {"trajectory_format": "mini-swe-agent-1.1", "messages": CHAT},
    "program-probes": {"messages": CHAT, "metadata": {}, "tokenization": {}},
    "swe-agent": {"trajectory": [], "history": CHAT},
    "openhands": [SDK_MESSAGE],
    "atif": {"schema_version": "ATIF-v1.6", "steps": [{"source": "user", "message": PARTS}]},
    "claude-code": [{"type": "user", "sessionId": "s", "message": CHAT[0]}],
    "codex": [{"type": "response_item", "payload": CHAT[0]}],
    "gemini-cli": {
        "sessionId": "s",
        "projectHash": "",
        "messages": [{"type": "user", "content": PARTS}],
    },
}


@pytest.mark.parametrize("name", FILES)
def test_parts_that_are_not_text_are_counted(tmp_path, caplog, name):
    run = load_one(tmp_path, FILES[name])
    assert (run.metadata["format"], run.messages[0].content) == (name, "A")
    assert run.metadata["omitted"] == {"images": 1, "hologram parts": 1}
    assert "images (1), hologram parts (1)" in caplog.text


def test_a_saved_run_keeps_the_count_without_warning_again(tmp_path, caplog):
    load([FILES["messages"]]).save(tmp_path / "saved.jsonl")
    caplog.clear()
    assert load(tmp_path)[0].metadata["omitted"]["images"] == 1
    assert not caplog.text


def test_fields_and_columns_that_are_not_read_are_counted(tmp_path):
    messages = [said("system", "S"), said("user", "A", images=["a.png"], weight=0, audio=None)]
    run = load_one(tmp_path, {"messages": messages, "system": "Other", "completion": "a"})
    assert list(run.metadata["omitted"]) == [
        "field 'images'",
        "column 'completion'",
        "column 'system'",
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": "R"},
        {"reasoning_details": [{"type": "reasoning.text", "text": "R"}]},
        {"content": [{"type": "reasoning", "reasoning": "R"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "R"}]}]},
    ],
)
def test_reasoning_is_kept_under_any_name(tmp_path, fields):
    run = load_one(tmp_path, {"messages": [said("assistant", "") | fields]})
    assert (run.steps[0].reasoning, run.metadata.get("omitted")) == ("R", None)


def test_records_of_an_unknown_kind_are_counted(tmp_path):
    (line,) = FILES["claude-code"]
    run = load_one(tmp_path, [line, line | {"type": "oracle"}])
    assert run.metadata["omitted"]["oracle lines"] == 1
    run = load_one(tmp_path, FILES["gemini-cli"] | {"messages": [{"type": "oracle"}]})
    assert run.metadata["omitted"] == {"oracle records": 1}


def test_openhands_events(tmp_path):
    extended = SDK_MESSAGE | {"llm_message": said("user", "A"), "extended_content": [{"text": "B"}]}
    run = load_one(tmp_path, [extended, {"kind": "Condensation", "summary": "S"}])
    assert (run.prompt, run.metadata["omitted"]) == ("AB", {"Condensation events": 1})
    arguments = {"content": "A", "image_urls": ["a", "b"]}
    events = [{"source": "user", "action": "message", "args": arguments}, {"observation": "recall"}]
    assert load_one(tmp_path, events).metadata["omitted"] == {"images": 2, "recall events": 1}
