import runpy
from pathlib import Path

import matplotlib.image
import numpy as np
import pandas as pd
import pytest

import latentprog as lp
from tests.recording.tiny import tiny_model, tiny_tokenizer
from tests.trajectories.formats.test_program_probes import BASELINE, FIXED, edit, turn
from tests.trajectories.samples import said, write

study = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "paper_study.py"))

TASKS, STEPS = 14, 5
NAMES = ["qwen-verified", "qwen-pro"]
BROKEN = edit(0, [], ["a", "b"], ["skipped"]) | {"compiles": False}
# Each task's rollouts, as their edits. The last has none, and so no labels.
ROLLOUTS = [[BROKEN, FIXED], [BROKEN | {"cmd_idx": 1}, FIXED | {"cmd_idx": 2}], []]


def publish(folder, task, number, tokenizer):
    """A run in the published schema, whose replies say whether its program is correct."""
    edits = ROLLOUTS[number]
    messages, history = [said("system", "S"), said("user", f"Repair {task}.")], []
    for step in range(STEPS):
        is_correct = any(e["test_results"]["resolved"] and e["cmd_idx"] < step for e in edits)
        command = ("Y" if is_correct else "N") * 40
        messages += [turn(command), said("user", "<returncode>0</returncode>")]
        history.append({"command": command, "diff": "+" * sum(e["cmd_idx"] <= step for e in edits)})
    messages[-1] = said("exit", "")
    ids, segments = [], []
    for index, message in enumerate(messages):
        start = len(ids)
        ids += tokenizer.encode(message["content"])
        segments.append({"message_idx": index, "start_token": start, "end_token": len(ids)})
    stem = f"{task}_run{number:02}" if number else task
    run = {
        "schema_version": "program-probes.agent_trajectory.v2",
        "messages": messages,
        "command_history": history,
        "metadata": {"instance_id": task, "outcome": bool(edits)},
        "tokenization": {"token_ids": ids, "segments": segments},
    }
    labels = {"instance_id": task, "edits": [BASELINE, *edits] if edits else []}
    write(folder / f"{stem}.json", run)
    write(folder / "labels" / f"{stem}_labels.json", labels)


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    root, tokenizer = tmp_path_factory.mktemp("paper"), tiny_tokenizer()
    tiny_model(num_hidden_layers=2).save_pretrained(root / "model")
    tokenizer.save_pretrained(root / "model")
    for benchmark in ("swebench", "swebench_pro"):
        folder = root / "trajs" / benchmark / "qwen36_35b_a3b_full"
        for task, number in np.ndindex(TASKS, len(ROLLOUTS)):
            publish(folder, f"{benchmark}-{task}", number, tokenizer)
    return lambda out, *options: [
        *map(str, (root / "trajs", out, "--model", root / "model", "--agents", "qwen", *options))
    ]


def test_the_study_writes_its_tables_and_figures(command, tmp_path):
    study["main"](command(tmp_path, "--k-max", 1, 2))
    out = tmp_path / "ours"

    counts = pd.read_csv(out / "table-1.csv", index_col="data_set")
    assert list(counts.index) == NAMES
    for name, row in counts.iterrows():
        store = lp.ActivationStore.open(out / "activations" / name)
        assert (row.runs, row.tasks, row.edits) == (3 * TASKS, TASKS, 4 * TASKS)
        assert (len(store), store.layers) == (2 * TASKS, (1, 2))
        assert {store.info(run_id).rendering for run_id in store.run_ids} == {"template"}
        near, far = (lp.HorizonResult.load(out / "results" / f"{name}-k{k}") for k in (1, 2))
        assert near.split == far.split
        assert (near.settings.k_max, far.settings.k_max, far.source.n_rows) == (1, 2, row.rows)

    aucs, penalties = (
        pd.read_csv(out / f"table-{n}.csv", index_col=["property", "data_set"]) for n in (5, 4)
    )
    assert len(aucs) == len(penalties) == 4 * len(NAMES)
    assert penalties[["1", "2"]].isin(far.settings.l2).all(axis=None)
    assert (aucs.loc["full_correctness", ["1", "2"]] > 0.9).all(axis=None)
    assert aucs["shuffled"].notna().all() and aucs["chosen_layer"].isin([1, 2]).all()

    transfer = pd.read_csv(out / "table-6.csv")
    assert len(transfer) == 2 * 4 * 2
    for row in transfer.itertuples():
        target = row.data_set.partition(" to ")[2]
        assert row.own == pytest.approx(aucs.loc[(row.property, target), str(row.layer)], abs=1e-4)
        assert row.transferred > 0.9 or row.property != "full_correctness"

    figures = {path.stem: matplotlib.image.imread(path) for path in out.glob("*.png")}
    by_window = {f"{kind}-k{k}" for kind in ("pooled", "matched", "horizons") for k in (1, 2)}
    assert figures.keys() == by_window | {f"figure-{n}" for n in (3, 4, 5, 7, "16-qwen")}
    assert all(image.std() > 0 for image in figures.values())


def test_the_papers_settings_read_its_ids_and_resume(command, tmp_path):
    options = study["parse"](command(tmp_path, "--settings", "paper"))
    runs = study["load"](options)
    kept = {name: each.filter(study["has_labels"]) for name, each in runs.items()}

    def work():
        store = study["record"]("qwen", kept, options)["qwen-pro"]
        result = study["sweep"]("qwen-pro", store, kept["qwen-pro"], 1, options)
        files = (options.out / folder for folder in ("activations", "checkpoints"))
        return (
            store,
            result,
            {p: p.stat().st_mtime_ns for f in files for p in f.rglob("*.safetensors")},
        )

    store, result, written = work()
    assert store.path == tmp_path / "paper" / "activations" / "qwen-pro"
    assert {store.info(run_id).rendering for run_id in store.run_ids} == {"rendered"}
    assert [len(part) for part in result.split[0]] == [9, 2, 3]
    assert not result.settings.matched
    assert len(written) > 4 * TASKS and work()[2] == written
