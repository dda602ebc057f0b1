import random
import re

import pytest
from minisweagent.agents.default import DefaultAgent
from minisweagent.models.test_models import DeterministicModel, make_output

from latentprog.labeling import Image, label_runs, open_workspace, replay_runs
from latentprog.trajectories import Message, ToolCall, Trajectory
from latentprog.trajectories.formats.mini_swe_agent import to_trajectory
from tests.components import DEBIAN, PODMAN, need_podman
from tests.labeling.toy import FILES, FIX, QUICK_TESTS, label_strings, toy_task

TASK = toy_task(test_command=QUICK_TESTS)
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def bash(command, returncode=0):
    return ToolCall("bash", {"command": command}, command=command, returncode=returncode)


def recorded(*steps):
    messages = [Message("assistant", tool_calls=tuple(calls)) for calls in steps]
    return Trajectory("run", task_id="toy", messages=messages)


def replayed_labels(run, **settings):
    runs = replay_runs([run], [TASK], progress=False, **settings)
    labelled = label_runs(runs, [TASK], progress=False)[0]
    return label_strings(labelled), labelled.metadata["replay_diverged_at"]


def test_a_run_of_mini_swe_agent_is_replayed_and_labelled(environment):
    commands = ["cat nothing", FIX, "git stash", "git stash pop", SUBMIT]
    model = DeterministicModel(outputs=[make_output("", [{"command": c}]) for c in commands])
    with open_workspace(TASK, environment) as workspace:
        agent = DefaultAgent(
            model, workspace, system_template="", instance_template="{{task}}", cost_limit=0
        )
        agent.run("Fix it.")
        run = to_trajectory(agent.serialize(), id="run", task_id="toy")
    expected = ["1000", "1110", "1000", "1110", "1110"]
    assert replayed_labels(run, environment=environment) == (expected, [])


def test_labels_are_unknown_from_a_divergence_unless_it_is_trusted():
    run = recorded([bash(FIX)], [bash("true"), bash("cat fetched")], [bash("git checkout .")])
    with pytest.warns(UserWarning, match="1 of 1 runs diverged"):
        assert replayed_labels(run) == (["1110", "????", "????"], [1])
        assert replayed_labels(run, trust_diverged=True) == (["1110", "1110", "1000"], [1])


def test_an_editor_that_cannot_be_repeated_diverges():
    view, edit = (ToolCall("str_replace_editor", {"command": c}) for c in ("view", "str_replace"))
    with pytest.warns(UserWarning, match="diverged"):
        assert replayed_labels(recorded([view], [edit])) == (["1000", "????"], [1])


def test_signals_missing_codes_and_calls_after_submitting():
    run = recorded([bash("kill -9 $$", -9), bash("false", None)], [], [bash(SUBMIT), bash(FIX)])
    assert replayed_labels(run) == (["1000"] * 3, [])


def test_a_replay_is_cached(tmp_path):
    run = recorded([bash("head -c 16 /dev/urandom > noise")])
    first, second, uncached = (
        replay_runs([run], [TASK], cache=cache, progress=False)[0].versions
        for cache in (tmp_path, tmp_path, None)
    )
    assert first == second != uncached


def test_a_container_that_fails_gives_unknown_versions():
    need_podman()
    task = toy_task(source=Image(DEBIAN, "echo no such commit >&2; false"), workdir="/srv")
    with pytest.warns(UserWarning, match="diverged"):
        runs = replay_runs([recorded([bash(FIX)])], [task], environment=PODMAN, progress=False)
    assert runs[0].versions[1].patch is None
    assert "no such commit" in runs[0].versions[1].error


def chat(*exchanges, **metadata):
    """A run that recorded what each command printed, but not what it returned."""
    messages = [
        message
        for command, output in exchanges
        for message in (
            Message("assistant", tool_calls=(bash(command, None),)),
            Message("tool", output),
        )
    ]
    return Trajectory("run", task_id="toy", messages=messages, metadata=metadata)


MISSING = "cat: gone: No such file or directory"
WITHOUT_CODES = {
    "an edit that fails only here": ([("sed -i s/a/b/ /repo/calc.py", ""), (FIX, "")], "??"),
    "the same, in a script": ([("sed -i s/a/b/ gone; echo done", "done"), (FIX, "")], "??"),
    "the same, in silence": ([("test -e /repo && " + FIX, "")], "?"),
    "an edit that failed only there": ([(FIX, "sed: calc.py: Permission denied")], "?"),
    "a code in the text": ([(FIX, "[Command finished with exit code 4]")], "?"),
    "failures on both sides": ([("cat gone", MISSING), ("grep -r zzz .", ""), (FIX, "")], "001"),
    "an open shell": ([("cd tests", ""), (FIX.replace("calc", "../calc"), "")], "01"),
    "its variables": ([("export F=calc.py", ""), (FIX.replace("calc.py", "$F"), "")], "01"),
    "fresh shells": ([("cd tests && true", ""), (FIX, "")], "01"),
    "either": ([("cd tests", ""), ("echo 'x * 2' > calc.py", "")], "0?"),
}


@pytest.mark.filterwarnings("ignore:.*diverged")
@pytest.mark.parametrize(("exchanges", "correct"), WITHOUT_CODES.values(), ids=WITHOUT_CODES)
def test_a_run_without_return_codes_is_held_to_its_output(exchanges, correct):
    labels, diverged = replayed_labels(chat(*exchanges))
    assert "".join(label[1] for label in labels) == correct
    assert diverged[:1] == [correct.index("?")] if "?" in correct else not diverged


@pytest.mark.parametrize(("agent", "correct"), [("mini-swe-agent-v2", "1"), ("openhands", "0")])
def test_a_known_agent_gets_its_own_kind_of_shell(agent, correct, environment):
    run = chat(*WITHOUT_CODES["either"][0], format=agent)
    assert replayed_labels(run, environment=environment)[0][-1][1] == correct


@pytest.mark.filterwarnings("ignore:.*diverged")
def test_runs_made_in_another_tree_are_never_replayed_to_a_wrong_label():
    rng = random.Random(0)
    there = toy_task(FILES | {"fix.sed": "s/x + 2/x * 2/", "undo.py": FILES["calc.py"]})
    commands = [FIX, "sed -i -f fix.sed calc.py", "cp undo.py calc.py", "cat gone", "cat calc.py"]
    for _ in range(10):
        exchanges, truth = [], []
        with open_workspace(there) as workspace:
            for command in rng.choices(commands, k=4):
                command += rng.choice(["", "; echo done"])
                exchanges.append((command, workspace.execute({"command": command})["output"]))
                truth.append("x * 2" in workspace.execute({"command": "cat calc.py"})["output"])
        labels, _ = replayed_labels(chat(*exchanges))
        for step, label in enumerate(labels):
            can_tell = not re.search("fix.sed|undo.py", str([c for c, _ in exchanges[: step + 1]]))
            assert label[1] == (str(int(truth[step])) if can_tell else "?")
