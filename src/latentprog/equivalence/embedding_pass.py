"""Run a model over a corpus, and keep the four readouts of each program at each layer."""

import hashlib
import json
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from latentprog._files import PathLike, as_path
from latentprog.cluster.jobs import map_jobs
from latentprog.equivalence import embedding_files as files
from latentprog.equivalence.corpus.collection import ProgramCorpus
from latentprog.equivalence.embeddings import Embeddings
from latentprog.equivalence.readouts import DEFAULT_TEMPLATE, READOUTS, Prompt, build_prompt
from latentprog.recording.origin import Origin

if TYPE_CHECKING:
    from latentprog.recording import ActivationRecorder

# Enough programs to batch by length with little padding, and little to lose if interrupted.
TASKS_PER_JOB = 5


class _Tokens(NamedTuple):
    ids: list[int]
    spans: list[tuple[int, int]]


def embed(
    recorder: "ActivationRecorder",
    corpus: ProgramCorpus,
    path: PathLike | None = None,
    *,
    template: str = DEFAULT_TEMPLATE,
    progress: bool = True,
) -> Embeddings:
    """Record the four readouts of every program, at every layer of the recorder, in one pass.

    Args:
        recorder: Reads the model. If it was given no layers, every layer is read, from 0.
        corpus: The programs.
        path: A folder to save into. Call again to resume, or after editing or adding tasks.
        template: The prompt, with `{source}`, `{call}` and `{comment}`.
        progress: Show a progress bar.
    """
    if not isinstance(corpus, ProgramCorpus):
        raise TypeError(f"embed needs a ProgramCorpus, not {type(corpus).__name__}.")
    entries: dict[str, list[files.ProgramEntry]] = defaultdict(list)
    tokens: dict[str, list[_Tokens]] = defaultdict(list)
    limit = recorder.stream.context_length
    # Sorted, so that a task keeps its file when the corpus puts its programs in another order.
    for index, program in sorted(enumerate(corpus), key=lambda pair: pair[1].key[1:]):
        prompt = build_prompt(program, template)
        labels = program.key._asdict()
        entries[labels.pop("task")].append(
            files.ProgramEntry(index=index, prompt=prompt.text, **labels)
        )
        tokens[program.task].append(own := _tokenize(recorder.tokenizer, prompt))
        if limit and len(own.ids) > limit:
            raise ValueError(
                f"Program {program.key} has {len(own.ids)} tokens, and the model reads at most "
                f"{limit}. Shorten it or leave it out."
            )
    tasks = [
        files.TaskEntry(id=task, digest=_digest(tokens[task]), programs=entries[task])
        for task in corpus.task_ids
    ]
    origin = recorder._origin(recorder.pooled_layers)
    settings = _settings(recorder, origin, template)
    manifest = files.Manifest(model=recorder.stream.name, settings=settings, tasks=tasks)
    folder = None if path is None else as_path(path)

    def embed_again(task: files.TaskEntry) -> Tensor:
        ids, spans = zip(*tokens[task.id], strict=True)
        return recorder.pool(ids, spans, progress=False)

    if folder:
        files.claim(folder, manifest, origin, embed_again)
    in_memory: dict[str, Tensor] = {}

    def record(batch: list[files.TaskEntry]) -> None:
        ids, spans = zip(*(own for task in batch for own in tokens[task.id]), strict=True)
        pieces = recorder.pool(ids, spans, progress=False).split([len(t.programs) for t in batch])
        for task, piece in zip(batch, pieces, strict=True):
            if folder:
                files.write_task(folder, task, piece)
            else:
                in_memory[task.id] = piece

    todo = [task for task in tasks if not (folder and files.task_path(folder, task).exists())]
    batches = [todo[start : start + TASKS_PER_JOB] for start in range(0, len(todo), TASKS_PER_JOB)]
    jobs = {", ".join(task.id for task in batch): batch for batch in batches}
    map_jobs(record, jobs, description="Embedding", progress=progress)
    pieces = (files.read_task(folder, t) if folder else in_memory.pop(t.id) for t in tasks)
    return Embeddings._assemble(manifest, pieces)


def _tokenize(tokenizer: Any, prompt: Prompt) -> _Tokens:
    """A prompt's ids, with its character spans turned into token spans."""
    encoding = tokenizer(prompt.text, return_offsets_mapping=True)
    if "offset_mapping" not in encoding:
        raise ValueError("Readouts need a fast tokenizer, which reports its tokens' offsets.")
    starts, ends = np.array(encoding["offset_mapping"]).T
    spans = []
    for readout, (start, end) in prompt.spans.items():
        # Special tokens have the offsets (0, 0), so they lie in no span.
        last = int(np.flatnonzero((starts < end) & (ends > 0))[-1])
        # The first position is an attention sink, whose huge values would swamp a mean.
        first = max(1, int(np.argmax(ends > start))) if readout == "mean" else last
        spans.append((min(first, last), last + 1))
    return _Tokens(encoding["input_ids"], spans)


def _settings(
    recorder: "ActivationRecorder", origin: Origin, template: str
) -> files.EmbeddingSettings:
    stream = recorder.stream
    return files.EmbeddingSettings(
        model_fingerprint=origin.model_fingerprint,
        dtype=str(next(stream.decoder.parameters()).dtype).removeprefix("torch."),
        n_blocks=stream.n_blocks,
        layers=recorder.pooled_layers,
        readouts=READOUTS,
        template=template,
    )


def _digest(tokens: list[_Tokens]) -> str:
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:32]
