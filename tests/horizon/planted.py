"""Simulated runs whose activations encode known things, and nothing else."""

import numpy as np
import pandas as pd
import torch

import latentprog as lp

K_MAX = 3
WIDTH = 16
SIGNAL_LAYER = 2


def planted_runs(look_ahead=0, *, tasks=200, rollouts=8, steps=20, rows=2, seed=0, prefix="task"):
    """Yield each run, its rows by layer, and their steps.

    A run is solved from a random step on, at a rate that depends on its task. `SIGNAL_LAYER`
    encodes the current label, the task's difficulty and the position. If the label changes within
    `look_ahead` steps, it also encodes in how many. Layer 1 is noise.
    """
    generator = np.random.default_rng(seed)
    t = np.repeat(np.arange(steps), rows)
    for task in range(tasks):
        ease = generator.normal()
        for rollout in range(rollouts):
            solved_at = generator.geometric(1 / (1 + np.exp(2.5 - ease)))
            signal, noise = generator.normal(size=(2, len(t), WIDTH)).astype(np.float32)
            signal[:, 0] += 1.5 * (t >= solved_at)
            signal[:, 1] += 2 * ease
            signal[:, 2] += 4 * t / steps
            for k in range(1, look_ahead + 1):
                signal[:, 2 + k] += 2 * (t + k == solved_at)
            run = lp.Trajectory.from_labels(
                f"{prefix}{task}/{rollout}",
                task_id=f"{prefix}{task}",
                labels={"solved": np.arange(steps) >= solved_at},
            )
            yield run, {1: torch.from_numpy(noise), SIGNAL_LAYER: torch.from_numpy(signal)}, t


def planted_study(path, look_ahead=0, model=None, **options):
    """A store at `path` and its runs."""
    store = lp.ActivationStore.create(path, model=model)
    runs = []
    for run, rows, steps in planted_runs(look_ahead, **options):
        store.add(run.id, rows, steps=steps)
        runs.append(run)
    return store, lp.TrajectoryDataset(runs)


def sparse_study(path, look_ahead, *, tasks=100, seed=0):
    """Steps of 24 rows. One is marked, and only it tells whether the run is about to be solved."""
    generator = np.random.default_rng(seed)
    store, runs, t = lp.ActivationStore.create(path), [], np.arange(8)
    for number in range(6 * tasks):
        if number % 6 == 0:
            ease = generator.normal()
        solved_at = generator.geometric(1 / (1 + np.exp(1.5 - ease)))
        rows, marked = generator.normal(size=(8, 24, WIDTH)), (t, generator.integers(24, size=8))
        rows[..., 0] += 1.5 * (t >= solved_at)[:, None]
        rows[..., 1] += 2 * ease
        rows[(*marked, 2)] += 4
        for k in range(1, look_ahead + 1):
            rows[(*marked, 2 + k)] += 2 * (t + k == solved_at)
        store.add(f"run{number}", {1: rows.reshape(-1, WIDTH).astype("f4")}, steps=t.repeat(24))
        labels = {"solved": t >= solved_at}
        runs.append(lp.Trajectory.from_labels(f"run{number}", task_id=number // 6, labels=labels))
    return store, lp.TrajectoryDataset(runs)


def sweep(store, runs, k_max=K_MAX, **options):
    return lp.HorizonSweep(k_max, **options).run(store, runs, progress=False)


def cell(result, analysis, k, predictor="probe", name="solved"):
    """One row of a result's table."""
    table = result.to_frame().set_index(["property", "analysis", "k", "predictor"]).sort_index()
    return table.loc[[(name, analysis, k, predictor)]].iloc[0]


def row_table(store, runs):
    """The signal layer's rows, and each one's run, task, step and label."""
    x = np.concatenate([store.rows(run.id, SIGNAL_LAYER) for run in runs])
    rows = [(r, r.task_id, t, r.labels("solved")[t]) for r in runs for t in store.steps(r.id)]
    return x, pd.DataFrame(rows, columns=["run", "task", "t", "label"])


def flat(shown):
    """A summary on one line."""
    return " ".join(str(shown).split())
