"""A user's small corpus, and embeddings with a planted answer."""

import json

import numpy as np

import latentprog as lp
from latentprog.equivalence import Embeddings

SOURCES = {
    "python": "def add(n):\n    total = n {operator} {number}  # a note\n    return total",
    "javascript": "function add(n) {{\n  return n {operator} {number};\n}}",
    "rust": "fn add(n: i32) -> i32 {{\n    n {operator} {number}\n}}",
}


def program_lines(tasks=2):
    return [
        {
            "task": f"task{task}",
            "algorithm": algorithm,
            "implementation": 0,
            "language": language,
            "source": source.format(operator=operator, number=task),
            "call": "add(3)",
        }
        for task in range(tasks)
        for algorithm, operator in enumerate("+*")
        for language, source in SOURCES.items()
    ]


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def planted_embeddings(tasks=30, signal=1.0, seed=0, keep=1.0, model="planted"):
    """Layer 2's `mean` holds the algorithm in 8 directions, under strong noise in 8 others.

    Layer 3 knows only the task. Every layer has a large offset for each language.
    """
    generator = np.random.default_rng(seed)
    task, algorithm, implementation, language = np.indices((tasks, 2, 2, 4)).reshape(4, -1)
    x = generator.normal(size=(len(task), 2, 4, 24)) * np.repeat([0.3, 3, 0.3], 8)
    x[..., 8:16] += 3 * generator.normal(size=(4, 2, 4, 8))[language]
    x[:, 0, 2, :8] += signal * generator.normal(size=(tasks, 2, 8))[task, algorithm]
    x[:, 0, 3, :8] += signal * generator.normal(size=(tasks, 8))[task]
    names = np.array(["python", "javascript", "cpp", "rust"])[language]
    keys = np.stack([task, algorithm, implementation, names], axis=1)
    words = generator.choice(list("abcdefgh"), size=(len(task), 20))
    prompts = np.array([" ".join(row) for row in words])
    kept = generator.random(len(task)) < keep
    return Embeddings(
        x[kept].astype("float32"),
        keys[kept],
        layers=range(4),
        readouts=("mean", "query"),
        prompts=prompts[kept].tolist(),
        model=model,
    )


def run_study(embeddings, held_out="rust", dim=16, **options):
    probe = lp.ContrastiveProbe(dim, steps=10)
    study = lp.EquivalenceStudy(held_out, probe=probe, ranks=(4, 8), permutations=50, resamples=200)
    return study.run(embeddings, progress=False, **options)
