"""Run the algorithmic equivalence study on the built-in corpus, with a model that suits a CPU."""

import argparse
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModel

from latentprog._files import as_path
from latentprog.demo import DEMO_MODEL
from latentprog.equivalence import Embeddings, EquivalenceStudy, ProgramCorpus
from latentprog.recording import ActivationRecorder

QUICK_TASKS = 25


def main(argv: Sequence[str] | None = None) -> None:
    """Record the corpus, run the study, print its summary, and write its report."""
    parser = argparse.ArgumentParser("python -m latentprog.demo equivalence", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="25 short tasks and a few layers")
    parser.add_argument("--model", default=DEMO_MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--held-out", default="rust", help="a language, or 'each'")
    parser.add_argument(
        "--random-model", action="store_true", help="add an untrained model as a baseline"
    )
    parser.add_argument("--out", type=as_path, default="latentprog-demo", help="where to write")
    arguments = parser.parse_args(argv)

    corpus = ProgramCorpus.builtin()
    if arguments.held_out not in (choices := [*corpus.languages, "each"]):
        parser.error(f"--held-out must be one of {', '.join(choices)}")
    recorder = ActivationRecorder(arguments.model)
    if arguments.quick:
        corpus = shortest_tasks(corpus, QUICK_TASKS)
        depth = recorder.stream.n_blocks
        layers = {-(-depth * sixths // 6) for sixths in range(5)}
        recorder = ActivationRecorder(recorder.stream.model, recorder.tokenizer, layers)
    name = re.sub(r"[^\w.-]+", "-", Path(arguments.model).name)
    folder = arguments.out / f"equivalence-{name}{'-quick' if arguments.quick else ''}"

    embeddings = recorder.embed(corpus, folder / "embeddings")
    untrained = _untrained(recorder, corpus, folder) if arguments.random_model else None
    result = EquivalenceStudy(arguments.held_out).run(embeddings, random_model=untrained)
    result.save(folder)
    print(result)
    result.report(folder / "report.html")
    print(f"\nThe report is {folder / 'report.html'}")


def shortest_tasks(corpus: ProgramCorpus, count: int) -> ProgramCorpus:
    """The first implementation of each algorithm, in the tasks where those are shortest.

    The shortest task comes first.
    """
    first = ProgramCorpus(program for program in corpus if program.implementation == "1")
    lengths: Counter[str] = Counter()
    for program in first:
        lengths[program.task] += len(program.source)
    return first.subset(sorted(lengths, key=lengths.__getitem__)[:count])


def _untrained(recorder: ActivationRecorder, corpus: ProgramCorpus, folder: Path) -> Embeddings:
    torch.manual_seed(0)
    with recorder.stream.device:
        model = AutoModel.from_config(recorder.stream.model.config)
    untrained = ActivationRecorder(model, recorder.tokenizer, recorder.layers)
    return untrained.embed(corpus, folder / "random-embeddings")
