"""From a folder of mini-swe-agent runs and their outcomes to a report.

    python examples/mini_swe_agent_runs.py runs/ --max-tokens 3000 --out report/

The question is whether a model's residual stream tells, partway through a run, that the run will
resolve its task. Unless `--model` is the model that wrote the runs, this is one model reading
another's runs: the result is about the reader, and says nothing of what the writer knew. Only each
run's first `--max-tokens` tokens are read. The summary and the report say both. Run it again
to resume.
"""

import argparse
from pathlib import Path

import latentprog as lp
from latentprog.demo import DEMO_MODEL


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the runs, in any layout of subfolders")
    parser.add_argument(
        "outcomes",
        type=Path,
        nargs="?",
        help="a CSV file, a SWE-bench report or a folder of them; by default, those with the runs",
    )
    parser.add_argument("--model", default=DEMO_MODEL)
    parser.add_argument("--layers", type=int, nargs="+", help="by default five, evenly spaced")
    parser.add_argument("--max-tokens", type=int, default=3000, help="of each run, with its prompt")
    parser.add_argument("--out", type=Path, default=Path("mini-swe-agent-report"))
    options = parser.parse_args()

    runs = lp.TrajectoryDataset.load(options.folder).with_outcomes(
        options.outcomes or options.folder
    )
    print(runs.summary("model").T)

    recorder = lp.ActivationRecorder(options.model, layers=options.layers)
    store = recorder.record(
        runs, options.out / "activations", max_tokens=options.max_tokens, too_long="truncate"
    )
    # `resolved` has one value a run, so there is no later label to look ahead to.
    result = lp.HorizonSweep(k_max=0, folds=5).run(store, runs)
    print(result, result.by_step("resolved"), sep="\n\n")
    result.save(options.out / "results")
    result.report(options.out / "report.html")
    print(f"Wrote {options.out / 'report.html'}")


if __name__ == "__main__":
    main()
