"""One run's safetensors file: its name, its header and its checksums."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, unquote

import numpy as np
import torch
import xxhash
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from latentprog._arguments import check_id
from latentprog._files import StoredFormat, atomic_path
from latentprog.trajectories.trajectory import Contents

RUN_FORMAT = StoredFormat("latentprog.activations.run", 1)
SUFFIX = ".safetensors"
LONGEST_NAME = 200  # file systems stop at 255 bytes

Rendering = Literal["sampled", "rendered", "template"]
"""Where a run's ids came from: its own "sampled" or "rendered" ids, or the chat template."""


class DamagedFileError(ValueError):
    """A run's file cannot be read, or no longer holds what was written."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, str(cause))  # as it was called, so that it can leave a worker
        self.path = path

    def __str__(self) -> str:
        return (
            f"{self.path} is damaged ({self.args[1]}). Call `record` again, which replaces it. If "
            "its rows came through `add`, delete the file and add them again."
        )


class RunInfo(BaseModel, frozen=True):
    """How a run was recorded. A run that came through `add` has only its id.

    Attributes:
        content_hash: A digest of the run's messages, tools and token ids.
        n_steps: The steps of the whole run, with rows or not.
        rendering: Where its token ids came from.
        cut_at: The token limit that the run passed, if it was truncated or skipped.
    """

    run_id: str
    content_hash: str | None = None
    n_steps: int | None = None
    rendering: Rendering | None = None
    cut_at: int | None = None


class Header(BaseModel, frozen=True):
    info: RunInfo
    checksums: dict[str, str]


def file_name(run_id: str) -> str:
    """A readable name. The digest keeps apart ids that are long or differ only in case."""
    check_id("run", run_id)
    digest = hashlib.sha256(run_id.encode()).hexdigest()[:16]
    return f"{quote(run_id, safe='')[:LONGEST_NAME]}.{digest}{SUFFIX}"


def run_ids_in(folder: Path) -> list[str]:
    """The ids of a folder's runs, sorted. Only a file whose name was cut has to be opened."""
    ids = []
    for path in folder.glob(f"*{SUFFIX}"):
        stem = path.name.rsplit(".", 2)[0]
        if file_name(run_id := unquote(stem)) == path.name:
            ids.append(run_id)
        elif len(stem) == LONGEST_NAME:
            ids.append(read_run(path)[0].info.run_id)
    return sorted(ids)


def write_run(path: Path, info: RunInfo, tensors: Mapping[str, torch.Tensor]) -> None:
    header = Header(info=info, checksums={name: _checksum(t) for name, t in tensors.items()})
    encoded = save(dict(tensors), RUN_FORMAT.tag | {"run": header.model_dump_json()})
    with atomic_path(path) as partial:
        partial.write_bytes(encoded)


def read_run(path: Path, names: Iterable[str] = ()) -> tuple[Header, dict[str, torch.Tensor]]:
    """The header, and those of the named tensors that the file has, checked against it."""
    with _naming_damage(path):
        file: Any = safe_open(path, framework="pt")
    with file:
        metadata = file.metadata() or {}
        if metadata.get("format") == RUN_FORMAT.name:
            RUN_FORMAT.check(metadata, path)  # a newer file is not a damaged one
        with _naming_damage(path):
            header = Header.model_validate_json(metadata["run"])
            if file_name(header.info.run_id) != path.name:
                raise ValueError(f"it holds run {header.info.run_id!r}")
            # A copy, so that the tensor does not keep the file mapped.
            tensors = {n: file.get_tensor(n).clone() for n in names if n in header.checksums}
            for name, tensor in tensors.items():
                if _checksum(tensor) != header.checksums[name]:
                    raise ValueError(f"{name!r} fails its checksum")
    return header, tensors


def content_hash(contents: Contents) -> str:
    """A digest of all that decides a run's tokens. Stores hold it, so it must never change."""
    messages = [
        [m.role, m.content, m.reasoning or None, m.tool_call_id]
        + [[call.name, call.arguments, call.id] for call in m.tool_calls if not call.inline]
        for m in contents.messages
    ]
    digest = xxhash.xxh3_128(json.dumps([messages, contents.tools]).encode())
    for step in contents.tokens.steps if contents.tokens else ():
        ids = [step.kept, len(step.added), len(step.generated), *step.added, *step.generated]
        digest.update(np.array(ids, dtype="<i8").tobytes())
    return digest.hexdigest()


def _checksum(tensor: torch.Tensor) -> str:
    digest = xxhash.xxh3_64(f"{tuple(tensor.shape)}".encode())
    if tensor.numel():
        digest.update(tensor.view(torch.uint8).numpy().data)
    return digest.hexdigest()


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, KeyError, ValueError) as error:
        raise DamagedFileError(path, error) from error
