"""Sweep real runs with a baseline and a probe of your own.

    python examples/mini_swe_agent_runs.py runs/ runs/outcomes.csv --out report/
    python examples/own_baseline_and_probe.py runs/ runs/outcomes.csv report/activations

The first command records the rows that this one reads.
"""

import sys

import numpy as np
from sklearn.decomposition import PCA
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import latentprog as lp

folder, outcomes, activations = sys.argv[1:]
runs = lp.TrajectoryDataset.load(folder).with_outcomes(outcomes)
store = lp.ActivationStore.open(activations)


def commands_so_far(run):
    """How many commands had searched, read a file or failed, up to each step: [step, 3]."""
    commands = [" ".join(call.command or "" for call in step.tool_calls) for step in run.steps]
    failed = [False, *(any(call.returncode for call in s.tool_calls) for s in run.steps[:-1])]
    kinds = [["grep" in command, "sed -n" in command] for command in commands]
    return np.column_stack([kinds, failed]).cumsum(axis=0)


habits = lp.horizon.Baseline("habits", commands_so_far, "Searches, reads and failures so far.")
linear = lp.HorizonSweep(k_max=0, folds=5, baselines=[habits]).run(store, runs)
print(linear, end="\n\n")

mlp = make_pipeline(StandardScaler(), PCA(32), MLPClassifier(64, alpha=1.0, early_stopping=True))
nonlinear = lp.HorizonSweep(k_max=0, folds=5, probe=mlp).run(store, runs)
print(nonlinear, end="\n\n")
print(nonlinear.compare(linear))
