"""A whole study on real parts: a served model repairs tasks inside Podman, and is then probed.

    python examples/to_gguf.py smol.gguf
    llama-server --model smol.gguf --host 127.0.0.1 --port 8080 --jinja
    python examples/served_study.py study/ --url http://127.0.0.1:8080/v1 --image python:3.12

The image needs bash, git and Python. Run it again to resume.
"""

import argparse
from pathlib import Path

import latentprog as lp
from latentprog.agents import Rewrite, generate_runs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def served_model(url):
    from minisweagent.models import get_model

    sampling = {"temperature": 0.9, "max_tokens": 96, "seed": 0}
    config = {
        "model_class": "litellm_textbased",
        "model_kwargs": {"api_base": url, "api_key": "none", **sampling},
        "cost_tracking": "ignore_errors",
    }
    return get_model(f"openai/{MODEL}", config)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--url", required=True)
    parser.add_argument("--image", required=True)
    parser.add_argument("--tasks", type=int, default=30)
    parser.add_argument("--rollouts", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()

    out, tasks = options.out, lp.data.repair_tasks()[: options.tasks]
    sandbox = {"environment": {"environment_class": "podman", "image": options.image}, "workers": 4}
    runs = generate_runs(
        served_model(options.url),
        tasks,
        out / "runs",
        n_rollouts=options.rollouts,
        actions=Rewrite(instance_template="```python\n{{source}}```\n{{task}} Give only code."),
        max_steps=options.steps,
        **sandbox,
    )
    runs = lp.labeling.label_runs(runs, tasks, cache=out / "tests", **sandbox)
    runs.save(out / "labelled.jsonl.gz")
    print(runs.summary())

    store = lp.ActivationRecorder(MODEL, layers=[8, 16]).record(runs, out / "activations")
    result = lp.HorizonSweep(k_max=1, folds=3).run(store, runs)
    print(result)
    print(f"The report is {result.report(out / 'report.html')}")


if __name__ == "__main__":
    main()
