"""How often the controlled horizon is wrong, in simulated worlds where the truth is known.

python benchmarks/controlled.py null | planted [--tasks 130] [--folds 5] [--attention]
python benchmarks/controlled.py sparse [--attention]
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice, product
from multiprocessing import get_context
from pathlib import Path

import pandas as pd
import torch

import latentprog as lp

sys.path.append(str(Path(__file__).parents[1]))
from tests.horizon.planted import sparse_study
from tests.horizon.worlds import WORLDS, world

# The rows' noise and the words in a text. A clean echo of a long text is hardest for the observer.
NULL_KINDS = [(1.0, 20), (0.3, 60)]


def study(seed, probe, name, look_ahead, tasks, folds, noise, words):
    torch.set_num_threads(1)
    options = {"tasks": tasks, "noise": noise, "words": words, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        if name == "sparse":  # One token in 24 carries any look-ahead.
            simulated = sparse_study(Path(folder) / "store", look_ahead, tasks=tasks, seed=seed)
        else:
            simulated = world(Path(folder) / "store", WORLDS[name], look_ahead, **options)
        # The other baselines bear on no horizon.
        sweep = lp.HorizonSweep(
            look_ahead + 2, folds=folds, probe=probe, baselines=False, seed=seed
        )
        result = sweep.run(*simulated, progress=False)
    horizon, table = result.horizon("solved"), result.to_frame()
    at_one = table.query("analysis == 'controlled' and k == 1").set_index("predictor")["auc"]
    return {
        "world": name,
        "planted": look_ahead,
        "matched too long": horizon.matched > look_ahead,
        "controlled too long": horizon.controlled > look_ahead,
        "controlled exact": horizon.controlled == look_ahead,
        "controlled above 0": horizon.controlled > 0,
        "probe's AUC": at_one["probe"],
        "observer's AUC": at_one["observer"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["null", "planted", "sparse"])
    parser.add_argument("--attention", action="store_true", help="use the attention probe")
    parser.add_argument("--studies", type=int, help="by default 200 null ones, or 30 planted")
    parser.add_argument("--tasks", type=int, help="by default 130 if null, or 400 if planted")
    parser.add_argument("--folds", type=int)
    arguments = parser.parse_args()
    if arguments.case == "null":
        size, count = (arguments.tasks or 130, arguments.folds), arguments.studies or 200
        kinds = [(name, 0, *size, *kind) for name, kind in product(WORLDS, NULL_KINDS)]
    elif arguments.case == "sparse":
        size, count = (arguments.tasks or 130, arguments.folds), arguments.studies or 60
        kinds = [("sparse", look_ahead, *size, 1.0, 0) for look_ahead in (0, 1)]
    else:
        size, count = (arguments.tasks or 400, arguments.folds), arguments.studies or 30
        kinds = [("mix", look_ahead, *size, *NULL_KINDS[0]) for look_ahead in (1, 3, 5)]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        chosen = enumerate(islice(cycle(kinds), count))
        probe = lp.AttentionProbe() if arguments.attention else None
        jobs = [pool.submit(study, seed, probe, *kind) for seed, kind in chosen]
        found = pd.DataFrame([job.result() for job in jobs])
    counted = {name: "sum" if found[name].dtype == bool else "mean" for name in found.columns[2:]}
    print(f"{count} studies of {size[0]} tasks, folds={size[1]}; AUCs are at k=1")
    print(found.groupby(["world", "planted"], sort=False).agg(counted).round(2).to_string())


if __name__ == "__main__":
    main()
