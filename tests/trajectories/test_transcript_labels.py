import pytest

from latentprog.trajectories import Message, ToolCall, Trajectory, TrajectoryDataset
from tests.trajectories.samples import load, plain

NAMES = ("transcript_edits_file", "transcript_runs_tests", "transcript_fails")


def labels(*calls, output="Done."):
    answers = [Message("tool", output, tool_call_id=call.id) for call in calls if output]
    run = Trajectory("a", messages=[Message("assistant", tool_calls=calls), *answers])
    (run,) = TrajectoryDataset([run]).with_transcript_labels()
    return tuple(plain(run.labels(name))[0] for name in NAMES)


def bash(command, returncode=0):
    return ToolCall("bash", {"command": command}, command=command, returncode=returncode)


@pytest.mark.parametrize(
    ("command", "edits", "tests"),
    [
        ("cat <<'EOF' > a.py\npytest\nEOF", 1, 0),
        ("cat > a.py << EOF\nx\nEOF\npython -m pytest -q", 1, 1),
        ("python - <<'PY'\nif a > b: print(open('a').read())\nPY", 0, 0),
        ("python3 - <<'PY'\nopen(path, 'w').write(x)\nPY", 1, 0),
        ("cd a && sed -E -i.bak 's/a/b/' a.py", 1, 0),
        ("sed -n '1,5p' a.py | grep -i 'a > b; rm x'", 0, 0),
        ("grep -rn pytest . 2>/dev/null; ls >&2 # > a", 0, 0),
        ("find . -name '*.orig' -exec rm {} +", 1, 0),
        ("git apply --check a.diff && git stash list", 0, 0),
        ("bash -lc 'echo a >> b; go test ./...'", 1, 1),
        ("A=1 timeout 60 ./tests/runtests.py admin 2>&1 | tail", 0, 1),
        ("pip install pytest && pytest --version; cat tests/test_a.py; test -f a", 0, 0),
        ("python test_fix.py", 0, 1),
        ("npm run test", 0, 1),
    ],
)
def test_commands(command, edits, tests):
    assert labels(bash(command)) == (edits, tests, 0)


def test_tools():
    view, edit = ({"command": command} for command in ("view", "str_replace"))
    assert labels(ToolCall("str_replace_editor", view)) == (0, 0, 0)
    refusal = "OBSERVATION:\nNo replacement was performed"
    assert labels(ToolCall("str_replace_editor", edit), output=refusal) == (1, 0, 1)
    assert labels(ToolCall("Edit", {}, is_error=True)) == (1, 0, 1)
    assert labels(ToolCall("edit", "edit 1:2\na > b", inline=True)) == (1, 0, 0)
    assert labels(ToolCall("pytest", "pytest a.py", inline=True)) == (0, 1, None)
    assert labels() == (0, 0, 0)


def test_what_the_text_does_not_tell_is_unknown():
    assert labels(ToolCall("Task", {})) == (None, None, None)
    assert labels(ToolCall("Task", {}), bash("rm a", 1)) == (1, None, 1)
    assert labels(bash("ls", None), output="Error: printed by the program")[2] is None
    assert labels(bash("ls", None), output="Exit code: 2\n")[2] == 1
    assert labels(ToolCall("Write", {}), output=None)[2] is None
    (bare,) = TrajectoryDataset([Trajectory("a", n_steps=2)]).with_transcript_labels()
    assert plain(bare.labels(NAMES[0])) == [None, None]


def test_real_runs_that_submit_a_diff_have_a_step_that_edits(shared):
    runs = load(shared / "trajectories").with_transcript_labels()
    submitted = runs.filter(lambda run: run.submission is not None)
    assert len(submitted) > 100
    assert [run.id for run in submitted if 1 not in run.labels(NAMES[0])] == []
