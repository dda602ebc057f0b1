import subprocess

from tests.trajectories.samples import load_one, said


def test_recorded_diffs_become_versions_that_git_applies(tmp_path):
    def git(*arguments, **options):
        return subprocess.check_output(["git", *arguments], cwd=tmp_path, text=True, **options)

    git("init", "-q")
    (tmp_path / "a.py").write_text("x = 1\ny = 1\n\n\n")
    git("add", "a.py")
    (tmp_path / "a.py").write_text("x = 2\ny = 1\n\n\n")
    diff = git("diff")
    states = [("ls", ""), ("edit 1:1", diff), ("", diff), ("ls", diff), ("git stash", "")]
    data = {
        "trajectory": [{"action": action, "state": {"diff": d.strip()}} for action, d in states],
        "history": [
            said("assistant", "Shown, not written.", is_demo=True, action="ls"),
            *(said("assistant", "Next.", action=action) for action, _ in states if action),
        ],
        "info": {"exit_status": "submitted"},
    }
    run = load_one(tmp_path, data, "a__b-1.traj")
    assert (run.task_id, run.n_steps) == ("a__b-1", 4)
    assert [(v.step, v.patch) for v in run.versions] == [(-1, ""), (1, diff), (3, "")]
    git("apply", "--cached", input=run.versions[1].patch)


def test_the_stated_task_wins_over_a_renamed_file(tmp_path):
    config = '{"problem_statement": {"id": "a__b-1"}}'
    data = {"trajectory": [], "history": [], "replay_config": config}
    assert load_one(tmp_path, data, "second-try.traj").task_id == "a__b-1"
