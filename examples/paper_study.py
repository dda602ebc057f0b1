"""Run the study of "Latent Programming Horizons in Coding Agents" on its published runs.

    hf download ASSERT-KTH/latent-programming-horizons-trajs --repo-type dataset --local-dir trajs
    python examples/paper_study.py trajs study

The paper's two models need GPUs. Stop it at any time: it resumes from the output folder.
docs/papers.md says what it writes, and how that differs from the paper.
"""

import argparse
import gc
import random
from collections.abc import Sequence
from functools import partial
from itertools import permutations
from pathlib import Path

import pandas as pd
import torch

import latentprog as lp
from latentprog.horizon import Fold, split_tasks
from latentprog.trajectories import PROPERTIES

# Each agent's folder in the data set, and the model that made its runs.
AGENTS = {
    "laguna": ("laguna_xs2_full", "poolside/Laguna-XS.2"),
    "qwen": ("qwen36_35b_a3b_full", "Qwen/Qwen3.6-35B-A3B"),
}
BENCHMARKS = {"verified": "swebench", "pro": "swebench_pro"}

# The study's data sets are named "<agent>-<benchmark>".
Runs = dict[str, lp.TrajectoryDataset]
Stores = dict[str, lp.ActivationStore]
Results = dict[str, lp.HorizonResult]


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    out = options.out
    published = load(options)
    # A run without edits has no labels in this data set, so its rows would never be used.
    runs = {name: each.filter(has_labels) for name, each in published.items()}
    stores: Stores = {}
    for agent in options.agents:
        stores |= record(agent, runs, options)
        gc.collect()  # the next model, and then the sweeps, size themselves to the free GPU memory
        torch.cuda.empty_cache()
    describe_data(published, stores, options.k_max, out)

    for k_max in options.k_max:
        results = {name: sweep(name, stores[name], runs[name], k_max, options) for name in runs}
        pooled = lp.plots.auc_by_horizon(results, layers=True, baselines=["persistence"])
        pooled.savefig(out / f"pooled-k{k_max}.png")
        if options.settings == "ours":
            lp.plots.three_horizons(results).savefig(out / f"horizons-k{k_max}.png")
            lp.plots.matched_auc(results).savefig(out / f"matched-k{k_max}.png")

    # Current-state probes use all rows, so on one split every window has the same ones.
    describe_probes(results, out)
    describe_transfer(results, stores, runs, options.agents, out)
    for agent in options.agents:
        name = f"{agent}-verified"
        draw_path(results[name], stores[name], runs[name], out / f"figure-16-{agent}.png")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("data", type=Path, help="the downloaded data set")
    add("out", type=Path, help="a folder for the activations, results, tables and figures")
    add("--settings", choices=["ours", "paper"], default="ours", help="default: ours")
    add("--agents", nargs="+", choices=AGENTS, default=list(AGENTS), help="default: both")
    add("--model", help="a name or folder, to read the runs in place of the model that made them")
    add("--k-max", nargs="+", type=int, default=[15, 50], help="the windows; default: 15 50")
    add("--ray", type=int, metavar="GPUS", help="work on Ray, with so many GPUs for a model")
    options = parser.parse_args(arguments)
    options.out /= options.settings
    return options


def load(options: argparse.Namespace) -> Runs:
    return {
        f"{agent}-{benchmark}": lp.TrajectoryDataset.load(options.data / folder / AGENTS[agent][0])
        for agent in options.agents
        for benchmark, folder in BENCHMARKS.items()
    }


def has_labels(run: lp.Trajectory) -> bool:
    return any(pd.notna(run.labels(name)).any() for name in PROPERTIES if name in run.properties)


def record(agent: str, runs: Runs, options: argparse.Namespace) -> Stores:
    # The default layers and stride are the paper's: 1, 11, 21, 31 and 40 of 40, every 5th token.
    recorder = lp.ActivationRecorder(options.model or AGENTS[agent][1])
    return {
        name: recorder.record(
            runs[name],
            options.out / "activations" / name,
            tokens="recorded" if options.settings == "paper" else "auto",
            cluster=None if options.ray is None else lp.RayCluster(gpus_per_worker=options.ray),
        )
        for name in (f"{agent}-{benchmark}" for benchmark in BENCHMARKS)
    }


def sweep(
    name: str,
    store: lp.ActivationStore,
    runs: lp.TrajectoryDataset,
    k_max: int,
    options: argparse.Namespace,
) -> lp.HorizonResult:
    is_ours = options.settings == "ours"
    tasks = list(runs.by_task())
    result = lp.HorizonSweep(k_max, properties=list(PROPERTIES), matched=is_ours).run(
        store,
        runs,
        split=split_tasks(tasks) if is_ours else [authors_split(tasks)],
        checkpoints=options.out / "checkpoints",
        cluster=None if options.ray is None else lp.RayCluster(),  # a sweep's worker needs one GPU
    )
    result.save(options.out / "results" / f"{name}-k{k_max}")
    print(f"{name}, k_max={k_max}", result, sep="\n", end="\n\n")
    return result


def authors_split(tasks: list[str]) -> Fold:
    """70/15/15, in the order that the authors' code draws."""
    order = sorted(tasks)
    random.Random(42).shuffle(order)
    train = int(0.70 * len(order))
    test = train + int(0.15 * len(order))
    return Fold(tuple(order[:train]), tuple(order[train:test]), tuple(order[test:]))


def describe_data(published: Runs, stores: Stores, windows: list[int], out: Path) -> None:
    table = pd.concat({name: runs.summary() for name, runs in published.items()}).droplevel(1)
    table["rows"] = {
        name: sum(len(store.steps(run_id)) for run_id in store.run_ids)
        for name, store in stores.items()
    }
    table.to_csv(out / "table-1.csv", index_label="data_set")
    lp.plots.dataset_statistics(published, k_max=windows).savefig(out / "figure-7.png")


def describe_probes(results: Results, out: Path) -> None:
    now = stack({name: result.to_frame() for name, result in results.items()})
    now = now.query("analysis == 'current'").set_index(["data_set", "property"])
    by_layer = now.query("predictor == 'probe by layer'")
    by_layer.pivot(columns="layer", values="l2").to_csv(out / "table-4.csv")
    by_layer.pivot(columns="layer", values="auc").assign(
        shuffled=now.query("predictor == 'token shuffle'")["auc"],
        chosen_layer=now.query("predictor == 'probe'")["layer"],
    ).to_csv(out / "table-5.csv")
    lp.plots.best_layer_auc(results).savefig(out / "figure-3.png")
    lp.plots.auc_by_layer(results).savefig(out / "figure-4.png")


def describe_transfer(
    results: Results, stores: Stores, runs: Runs, agents: list[str], out: Path
) -> None:
    at_chosen_layer, by_layer = {}, {}
    for agent in agents:
        for source, target in permutations(f"{agent}-{benchmark}" for benchmark in BENCHMARKS):
            transfer = partial(
                results[source].transfer, stores[target], runs[target], own=results[target]
            )
            name = f"{source} to {target}"
            at_chosen_layer[name] = transfer()
            by_layer[name] = pd.concat(transfer(layer=n).to_frame() for n in stores[target].layers)
    lp.plots.transfer_auc(at_chosen_layer).savefig(out / "figure-5.png")
    stack(by_layer).to_csv(out / "table-6.csv", index=False)


def draw_path(
    result: lp.HorizonResult, store: lp.ActivationStore, runs: lp.TrajectoryDataset, path: Path
) -> None:
    """The paper does not name its rollouts, so take the resolved one with the most edits."""
    run = max(runs, key=lambda run: (run.labels("resolved")[0] == 1, len(run.edit_steps)))
    trajectory = lp.latent_trajectory(store, run, result.horizon("full_correctness").layer)
    lp.plots.latent_path(trajectory, "full_correctness").savefig(path)


def stack(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["data_set"]).reset_index("data_set")


if __name__ == "__main__":
    main()
