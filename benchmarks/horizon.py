"""HorizonSweep as a whole: what its controls cost, how it scales, and how often it is wrong.

python benchmarks/horizon.py controls | scale | paper | null
python benchmarks/horizon.py steps --runs-folder RUNS --folder CACHE
"""

import argparse
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from probe_data import correlated_rows
from scipy.stats import norm
from timing import print_machine, timed

import latentprog as lp
from latentprog.trajectories import Message

sys.path.append(str(Path(__file__).parents[1]))
from tests.horizon import planted

STEPS, ROWS_A_STEP, ROLLOUTS = 50, 20, 5


def simulated_study(
    path, n_runs, width, layers, properties, n_steps=STEPS, rows_a_step=ROWS_A_STEP
):
    """Runs with text and bfloat16 rows, by default 1,000. Rows encode each label weakly."""
    generator = np.random.default_rng(0)
    noise = torch.from_numpy(correlated_rows(8000, width))
    directions = noise[:properties] - noise.mean(0)
    store, runs = lp.ActivationStore.create(path), []
    steps = np.repeat(np.arange(n_steps), rows_a_step)

    def text(words):
        return " ".join(f"w{word}" for word in generator.zipf(1.3, words))

    for number in range(n_runs):
        if number % ROLLOUTS == 0:
            prompt = text(400)
        labels = np.arange(n_steps)[:, None] >= generator.geometric(0.02, properties)
        signal = torch.from_numpy(labels[steps]).float() @ directions * (0.8 / width**0.5)

        def rows():
            picks = torch.from_numpy(generator.integers(len(noise), size=(4, len(steps))))
            return (noise[picks].sum(0) / 2 + signal).bfloat16()  # noqa: B023

        store.add(f"run{number}", {layer: rows() for layer in range(layers)}, steps=steps)
        turns = [[Message("assistant", "edit"), Message("tool", text(100))] for _ in range(n_steps)]
        runs.append(
            lp.Trajectory(
                f"run{number}",
                task_id=f"task{number // ROLLOUTS}",
                messages=[Message("user", prompt), *(m for turn in turns for m in turn)],
                labels={f"p{p}": labels[:, p] for p in range(properties)},
            )
        )
    return store, lp.TrajectoryDataset(runs)


def timed_sweep(store, runs, **options):
    return timed(lambda: lp.HorizonSweep(**options).run(store, runs, progress=False))[0]


def controls(folder, arguments):
    study = simulated_study(folder / "store", 100, 576, layers=5, properties=4)
    options = {"k_max": arguments.k_max}
    pooled = timed_sweep(*study, matched=False, baselines=False, resamples=1, **options)
    total = timed_sweep(*study, **options)
    print(f"100,000 × 576 × 5 layers, 4 properties, {options}")
    print(f"  pooled probes alone: {pooled:.1f} s; the default sweep: {total:.1f} s")
    print(f"  what the defaults add is {(total - pooled) / pooled:.2f}× the pooled probes")


def sweep_from_disk(folder, k_max):
    store, runs = (
        lp.ActivationStore.open(folder / "store"),
        lp.TrajectoryDataset.load(folder / "runs.jsonl", progress=False),
    )
    return timed_sweep(store, runs, k_max=k_max), resource.getrusage(
        resource.RUSAGE_SELF
    ).ru_maxrss / 1e6


def scale(folder, arguments):
    seconds = []
    for n_runs in arguments.runs:
        study = folder / f"{n_runs}-runs"
        if not (study / "runs.jsonl").exists():
            simulated_study(study / "store", n_runs, 2048, 1, 1)[1].save(study / "runs.jsonl")
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # for its own peak memory
            total, peak = process.submit(sweep_from_disk, study, arguments.k_max).result()
        seconds.append(total)
        print(f"{n_runs * 1000:,} × 2,048, k_max={arguments.k_max}: {total:.1f} s", end=" ")
        print(f"({total / seconds[0]:.1f}×); peak {peak:.2f} GB")


def paper(folder, arguments):
    """The paper's largest data set, as one row a step."""
    if not (folder / "runs.jsonl").exists():
        simulated_study(folder / "store", 6921, 2048, 5, 4, 52, 1)[1].save(folder / "runs.jsonl")
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        total, peak = process.submit(sweep_from_disk, folder, arguments.k_max).result()
    print(f"6,921 runs × 52 steps × 2,048, five layers: {total / 60:.1f} min; peak {peak:.1f} GB")


def steps(folder, arguments):
    """Real runs, as every fifth token and as pooled steps."""
    source = Path(arguments.runs_folder)
    sample = lp.TrajectoryDataset.load(source).with_outcomes(source / "outcomes.csv")
    model, sweep = "HuggingFaceTB/SmolLM2-135M-Instruct", lp.HorizonSweep(2, folds=5)
    for name, runs, options in (
        ("demo", lp.data.demo_runs(), {"layers": [1, 8, 16]}),
        (source.name, sample.with_transcript_labels(), {"layers": [2, 5, 8], "dtype": "bfloat16"}),
    ):
        results = []
        for rows, pool in (("tokens", None), ("steps", "step")):
            path, recorder = folder / f"{name}-{rows}", lp.ActivationRecorder(model, **options)
            store = recorder.record(runs, path, pool=pool, too_long="truncate")
            seconds, result = timed(lambda: sweep.run(store, runs, progress=False))  # noqa: B023
            size = sum(file.stat().st_size for file in path.rglob("*.safetensors"))
            print(
                f"{path.name}: {result.source.n_rows:,} rows, {size / 1e6:.1f} MB, {seconds:.1f} s"
            )
            results.append(result)
        print(results[1].compare(results[0]))


def null(folder, arguments):
    """No look-ahead is planted, so every matched AUC at k ≥ 1 is truly 0.5."""
    found = {None: [], 5: []}
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory(dir=folder) as path:
            size = {"tasks": 60, "rollouts": 4, "steps": 10, "rows": 2}
            study = planted.planted_study(Path(path) / "store", seed=seed, **size)
            for folds, outcomes in found.items():
                result = planted.sweep(
                    *study, 2, folds=folds, baselines=False, layers=[2], seed=seed
                )
                # At k=0, matched rows differ only in a feature that is shifted by 1.5 deviations.
                truths = [norm.cdf(result_shift(result)), 0.5, 0.5]
                cells = [planted.cell(result, "matched", k) for k in range(3)]
                covered = [
                    np.nan if np.isnan(cell.auc_low) else cell.auc_low <= truth <= cell.auc_high
                    for cell, truth in zip(cells, truths, strict=True)
                ]
                horizon = result.horizon("solved")
                outcomes.append([bool(horizon.matched), horizon.pooled == 2, *covered])
    for folds, outcomes in found.items():
        false_alarm, pooled, *coverage = np.nanmean(np.array(outcomes, dtype=float), axis=0)
        print(f"{arguments.seeds} seeds, {folds=}: matched horizon above 0 in {false_alarm:.1%},")
        print(
            f"  pooled horizon at k_max in {pooled:.1%}; coverage at k=0, 1, 2:",
            np.round(coverage, 3),
        )


def result_shift(result):
    """The z-score whose normal CDF is the true matched AUC of the result's k=0 probes."""
    coef = [result.probe("solved", matched=True, fold=i).coef_[0] for i in range(len(result.split))]
    return np.mean([1.5 * w[0] / np.linalg.norm(w) / np.sqrt(2) for w in coef])


if __name__ == "__main__":
    cases = {case.__name__: case for case in (controls, scale, paper, steps, null)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--folder", type=Path, help="keep the stores here (up to 9 GB)")
    parser.add_argument("--runs-folder", help="for `steps`: runs with an outcomes.csv")
    parser.add_argument("--k-max", type=int, default=15)
    parser.add_argument("--runs", type=int, nargs="+", default=[200, 2000], help="for `scale`")
    parser.add_argument("--seeds", type=int, default=200, help="for `null`")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        cases[arguments.case](arguments.folder or Path(scratch), arguments)
