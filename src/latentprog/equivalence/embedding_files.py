"""A folder of embeddings: a manifest, and a safetensors file for each task.

A task's file is named by a digest of its tokens and spans. So a file can never serve a program
that has changed, and a corpus that grows or is edited records only the tasks that differ.
"""

import json
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from latentprog._files import StoredFormat, atomic_path, read_json, write_text
from latentprog._provenance import check_resumable
from latentprog.recording.origin import Origin, disagreement

MANIFEST_FORMAT = StoredFormat("latentprog.embeddings", 1)
TASK_FORMAT = StoredFormat("latentprog.embeddings.task", 1)
MANIFEST_NAME = "embeddings.json"


class EmbeddingSettings(BaseModel):
    """All that must stay the same for a folder's files to belong together."""

    model_fingerprint: str
    dtype: str
    n_blocks: int
    layers: tuple[int, ...]
    readouts: tuple[str, ...]
    template: str


class ProgramEntry(BaseModel):
    index: int
    algorithm: str
    implementation: str
    language: str
    prompt: str


class TaskEntry(BaseModel):
    id: str
    digest: str = Field(pattern=r"^[0-9a-f]+$")
    programs: list[ProgramEntry]


class Manifest(BaseModel):
    model: str
    settings: EmbeddingSettings
    tasks: list[TaskEntry]


def task_path(folder: Path, task: TaskEntry) -> Path:
    return folder / f"{task.digest}.safetensors"


def claim(
    folder: Path, manifest: Manifest, origin: Origin, embed_again: Callable[[TaskEntry], Tensor]
) -> None:
    """Start or resume a folder, unless it holds files that came from another computation."""
    known = task = None
    if any(folder.glob("*.safetensors")):
        refusal = f"{folder} holds other embeddings"
        stored, wanted = (each.settings.model_dump() for each in (read_manifest(folder), manifest))
        check_resumable(stored, wanted, refusal)
        if known := Origin.load(folder):
            origin.check_continues(known, refusal)
        task = next((task for task in manifest.tasks if task_path(folder, task).exists()), None)
        # Hooks may act on any token, and release 0.2 kept no origin, so a task is embedded again.
        if task and (known is None or known.hooks or origin.hooks):
            then, now = (
                x.flatten(1, 2).transpose(0, 1)
                for x in (read_task(folder, task), embed_again(task))
            )
            if share := disagreement(then, now, origin.is_half):
                raise ValueError(
                    f"{refusal}: those of task {task.id!r} now come out {share:.1%} different. "
                    "Use the same model to resume, or another folder."
                )
    if known is None or (known.hooks and not origin.hooks and task):
        origin.save(folder)
    write_text(folder / MANIFEST_NAME, json.dumps(MANIFEST_FORMAT.tag | manifest.model_dump()))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a folder of embeddings: it has no {path.name}.")
    content = read_json(path, MANIFEST_FORMAT)
    try:
        return Manifest.model_validate(content)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def write_task(folder: Path, task: TaskEntry, activations: Tensor) -> None:
    with atomic_path(task_path(folder, task)) as partial:
        partial.write_bytes(save({"activations": activations}, TASK_FORMAT.tag | {"task": task.id}))


def read_task(folder: Path, task: TaskEntry) -> Tensor:
    path = task_path(folder, task)
    try:
        with safe_open(path, framework="pt") as file:
            TASK_FORMAT.check(file.metadata(), path)
            activations: Tensor = file.get_tensor("activations")
    except SafetensorError as error:
        raise ValueError(
            f"{path}, of task {task.id!r}, is damaged ({error}). Delete it and call `embed` again."
        ) from error
    return activations
