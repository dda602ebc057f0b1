import pytest
from minisweagent.agents.default import DefaultAgent
from minisweagent.models.test_models import DeterministicModel, make_output

from latentprog.labeling import Image, label_runs, open_workspace, replay_runs
from latentprog.trajectories import Message, ToolCall, Trajectory
from latentprog.trajectories.formats.mini_swe_agent import to_trajectory
from tests.labeling.toy import CONTAINERS, FIX, QUICK_TESTS, label_strings, toy_task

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


def test_a_container_that_fails_gives_unknown_versions(tmp_path):
    task = toy_task(source=Image(str(tmp_path), setup="echo no such commit >&2; false"))
    with pytest.warns(UserWarning, match="diverged"):
        runs = replay_runs([recorded([bash(FIX)])], [task], environment=CONTAINERS, progress=False)
    assert runs[0].versions[1].patch is None
    assert "no such commit" in runs[0].versions[1].error
