"""A model's readouts of a corpus: one vector for each program, readout and layer."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from latentprog._files import PathLike, as_path
from latentprog.equivalence.corpus.programs import ProgramKey
from latentprog.equivalence.embedding_files import Manifest, read_manifest, read_task, task_path
from latentprog.equivalence.readouts import READOUTS


@dataclass(frozen=True, eq=False, init=False)
class Embeddings:
    """What `recorder.embed` returns. Build one yourself to study activations from elsewhere.

    Attributes:
        activations: [program, readout, layer, d].
        keys: Each program's task, algorithm, implementation and language.
        layers: The layer of each place on the third axis.
        readouts: The name of each place on the second axis.
        prompts: The text that the model read for each program. Without it, no TF-IDF baseline.
        n_blocks: The model's depth, for relative depth. By default, the deepest layer.
        model: The model's name.
        model_fingerprint: A digest of its weights.
        template: The prompts' template.
    """

    activations: Float[Tensor, "program readout layer d"]
    keys: Sequence[ProgramKey]
    layers: Sequence[int]
    readouts: Sequence[str]
    prompts: Sequence[str] | None
    n_blocks: int | None
    model: str
    model_fingerprint: str | None
    template: str | None

    def __init__(
        self,
        activations: Float[Tensor | np.ndarray, "program readout layer d"],
        keys: Iterable[Iterable[object]],
        layers: Iterable[int],
        readouts: Sequence[str] = READOUTS,
        prompts: Sequence[str] | None = None,
        n_blocks: int | None = None,
        model: str = "model",
        model_fingerprint: str | None = None,
        template: str | None = None,
    ) -> None:
        vars(self).update(
            activations=torch.as_tensor(activations).detach(),
            keys=list(map(_key, keys)),
            layers=tuple(map(int, layers)),
            readouts=tuple(readouts),
            prompts=None if prompts is None else tuple(prompts),
            n_blocks=n_blocks,
            model=model,
            model_fingerprint=model_fingerprint,
            template=template,
        )
        expected = (len(self.keys), len(self.readouts), len(self.layers))
        if self.activations.shape[:-1] != expected:
            raise ValueError(
                f"activations must be [program, readout, layer, d], here {(*expected, 'd')}; "
                f"got shape {tuple(self.activations.shape)}."
            )
        if len(set(self.keys)) < len(self.keys):
            raise ValueError("Two programs have the same key. Give each its own implementation.")
        if any(len(set(names)) < len(names) for names in (self.layers, self.readouts)):
            raise ValueError(f"A layer or readout is repeated: {self.layers}, {self.readouts}.")
        if self.prompts is not None and len(self.prompts) != len(self.keys):
            raise ValueError(f"There are {len(self.prompts)} prompts for {len(self)} programs.")

    @classmethod
    def load(cls, path: PathLike, *, partial: bool = False) -> Self:
        """Read the folder that `recorder.embed` wrote.

        Args:
            path: The folder.
            partial: Take the tasks that are finished, rather than refuse an unfinished folder.
        """
        folder = as_path(path)
        manifest = read_manifest(folder)
        finished = [task for task in manifest.tasks if task_path(folder, task).exists()]
        if len(finished) < (1 if partial else len(manifest.tasks)):
            raise ValueError(
                f"{folder} holds {len(finished)} of its {len(manifest.tasks)} tasks. Call `embed` "
                "again to finish it, or load those with partial=True."
            )
        manifest = manifest.model_copy(update={"tasks": finished})
        return cls._assemble(manifest, (read_task(folder, task) for task in finished))

    @classmethod
    def _assemble(cls, manifest: Manifest, pieces: Iterable[Tensor]) -> Self:
        """Join one tensor for each of the manifest's tasks, in the corpus's order of programs."""
        programs = sorted(
            (p.index, ProgramKey(task.id, p.algorithm, p.implementation, p.language), p.prompt)
            for task in manifest.tasks
            for p in task.programs
        )
        row_of = {index: row for row, (index, _, _) in enumerate(programs)}
        activations = torch.empty(0)
        for task, piece in zip(manifest.tasks, pieces, strict=True):
            if not activations.numel():
                activations = piece.new_empty(len(programs), *piece.shape[1:])
            activations[[row_of[program.index] for program in task.programs]] = piece
        _, keys, prompts = zip(*programs, strict=True)
        settings = manifest.settings.model_dump(exclude={"dtype"})
        return cls(activations, keys, prompts=prompts, model=manifest.model, **settings)

    def rows(self, layer: int, readout: str = "mean") -> Float[Tensor, "program d"]:
        """One layer and readout, a row for each of `keys`."""
        if layer not in self.layers or readout not in self.readouts:
            raise ValueError(
                f"These embeddings have layers {list(self.layers)} and readouts "
                f"{list(self.readouts)}; got layer {layer!r} and readout {readout!r}."
            )
        return self.activations[:, self.readouts.index(readout), self.layers.index(layer)]

    def grid(
        self, layer: int, readout: str = "mean"
    ) -> Float[Tensor, "task algorithm implementation language d"]:
        """One layer and readout as `metrics.clsa` and `metrics.rsa` take it, NaN where missing."""
        return self.labels.grid(self.rows(layer, readout))

    @cached_property
    def labels(self) -> "Labels":
        """The keys as numbers: `.tasks`, `.groups` and `.languages`, one for each program."""
        return Labels(self.keys)

    def __len__(self) -> int:
        return len(self.keys)

    def __repr__(self) -> str:
        return (
            f"Embeddings({self.model!r}, {len(self):,} programs, {len(self.readouts)} readouts, "
            f"{len(self.layers)} layers, width {self.activations.shape[-1]})"
        )


class Labels:
    """Each program's labels as numbers from 0, in order of first appearance.

    `groups` number the algorithms of the whole corpus, and `algorithms` those of each task.
    """

    def __init__(self, keys: Sequence[ProgramKey]) -> None:
        self.task_names = list(dict.fromkeys(key.task for key in keys))
        self.language_names = list(dict.fromkeys(key.language for key in keys))
        self.tasks = _numbered(((), key.task) for key in keys)
        self.groups = _numbered(((), key[:2]) for key in keys)
        self.languages = _numbered(((), key.language) for key in keys)
        self.algorithms = _numbered((key.task, key.algorithm) for key in keys)
        implementations = _numbered((key[:2], key.implementation) for key in keys)
        self._places = (self.tasks, self.algorithms, implementations, self.languages)

    def grid(
        self, rows: Float[Tensor, "program d"]
    ) -> Float[Tensor, "task algorithm implementation language d"]:
        """The rows on one axis for each label, with NaN where there is no program."""
        shape = [int(axis.max()) + 1 for axis in self._places]
        grid = rows.new_full((*shape, rows.shape[1]), torch.nan)
        grid[self._places] = rows
        return grid

    def __repr__(self) -> str:
        return (
            f"Labels(programs={len(self.tasks)}, tasks={len(self.task_names)}, "
            f"groups={len(set(self.groups))}, languages={self.language_names})"
        )


def _key(labels: Iterable[object]) -> ProgramKey:
    texts = [labels] if isinstance(labels, str) else list(map(str, labels))
    if len(texts) != len(ProgramKey._fields):
        raise ValueError(f"A key is ({', '.join(ProgramKey._fields)}); got {labels!r}.")
    return ProgramKey(*texts)


def _numbered(labels: Iterable[tuple[object, object]]) -> Int[np.ndarray, " program"]:
    """Number each (parent, label) pair's label within its parent."""
    seen: dict[object, dict[object, int]] = defaultdict(dict)
    return np.array([seen[parent].setdefault(label, len(seen[parent])) for parent, label in labels])
