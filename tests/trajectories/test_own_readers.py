from types import SimpleNamespace

import pytest

from latentprog.trajectories import Message, Trajectory
from tests.trajectories.samples import chat, load, said, write

ROWS = [{"answer": "a"}, {"answer": "b"}]


def run_of(text, id):
    return Trajectory(id, messages=[Message("assistant", text)])


def gives_a_run(row, id):
    return run_of(row.pop("answer"), id) if row.get("answer") else None


def gives_a_row(row):
    return chat(row["answer"]) if "answer" in row else None


class Answers:
    NAME = "answers"

    def matches(self, value):
        return isinstance(value, dict) and "answer" in value

    def to_trajectory(self, value, *, id):
        return run_of(value["answer"], id)


MODULE = SimpleNamespace(matches=Answers().matches, to_trajectory=Answers().to_trajectory)


def replies(runs):
    return {run.id: "".join(step.content for step in run.steps) for run in runs}


@pytest.mark.parametrize("reader", [gives_a_run, gives_a_row, Answers, Answers(), MODULE])
def test_a_reader_of_rows_works_beside_the_built_in_ones(tmp_path, reader):
    write(tmp_path / "lines.jsonl", *ROWS, chat("c"))
    write(tmp_path / "array.json", ROWS)
    write(tmp_path / "one.json", ROWS[0])
    write(tmp_path / "bare.json", [said("assistant", "d")])
    write(tmp_path / "preds.json", [{"model_patch": ""}])
    assert replies(load(tmp_path, readers=[reader])) == {
        **{"array#0": "a", "array#1": "b", "bare": "d"},
        **{"lines#0": "a", "lines#1": "b", "lines#2": "c", "one": "a"},
    }
    assert replies(load([dict(ROWS[0])], readers=reader)) == {"rows#0": "a"}


def test_a_reader_of_event_lists_gets_all_the_lines(tmp_path):
    def events(lines, id):
        return run_of(lines[0]["answer"] + lines[1]["answer"], id)

    write(tmp_path / "lines.jsonl", *ROWS)
    write(tmp_path / "array.json", ROWS)
    runs = load(tmp_path, readers=[events])
    assert (replies(runs), runs[0].metadata["format"]) == ({"array": "ab", "lines": "ab"}, "events")


def test_a_reader_of_files_may_give_many_runs(tmp_path):
    def from_text(path):
        if path.suffix == ".txt":
            yield from map(chat, path.read_text().split())

    (tmp_path / "notes.txt").write_text("a b")
    write(tmp_path / "run.json", chat("c"))
    runs = load(tmp_path, readers=[from_text])
    assert replies(runs) == {"notes.txt#0": "a", "notes.txt#1": "b", "run": "c"}


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        (lambda row: row["typo"], r"rows\.jsonl: line 1: the reader <lambda> raised KeyError"),
        (lambda row: "text", "returned 'text', not a Trajectory"),
        (lambda row: {"text": 1}, "returned a row without a chat"),
        ("atif", "must be a function"),
    ],
)
def test_a_faulty_reader_is_named_and_not_passed_by(tmp_path, reader, message):
    with pytest.raises((ValueError, TypeError), match=message):
        load(write(tmp_path / "rows.jsonl", chat(), chat()), readers=[reader])
