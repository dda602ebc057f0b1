"""Activations on disk: one file a run, beside each row's step and token position."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from numpy.typing import ArrayLike

from latentprog._arguments import check_type
from latentprog._files import PathLike, as_path
from latentprog._sites import Site
from latentprog.recording import run_files
from latentprog.recording.checks import checked_tensors
from latentprog.recording.kinds import KINDS, kind_numbers
from latentprog.recording.run_files import Header, RunInfo
from latentprog.recording.settings import (
    SETTINGS_FILE,
    StoreSettings,
    merge_settings,
    read_settings,
)
from latentprog.trajectories import Trajectory


class Confidence(NamedTuple):
    """How sure the recorded model was of every generated token of a run, in nats.

    Attributes:
        steps: The step of each token.
        logprobs: The log-probability that the model gave it.
        entropies: The entropy of the model's distribution over what could have stood there.
    """

    steps: Int[np.ndarray, " token"]
    logprobs: Float[np.ndarray, " token"]
    entropies: Float[np.ndarray, " token"]


class ActivationStore:
    """A folder of a model's rows, by run and layer. Labels are not part of it.

    Make one with `ActivationRecorder.record`, `create` or `open`. Several processes may write to
    one store, and each sees the others' runs as they land.

    Attributes:
        path: The folder.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self._settings = read_settings(self.path)

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Open an existing store."""
        return cls(path)

    @classmethod
    def create(cls, path: PathLike, *, exist_ok: bool = False, **settings: Any) -> Self:
        """Make an empty store. The first `add` fixes its layers, width and dtype.

        Args:
            path: The folder, which need not exist.
            exist_ok: Open the store that is already there, if its settings agree.
            **settings: What is known of the rows, such as `model="Qwen/Qwen3-8B"`,
                `model_fingerprint`, `site` or `stride`. See `StoreSettings`.
        """
        folder = as_path(path)
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file, and a store is a folder. Name another.")
        if not (folder / SETTINGS_FILE).exists():
            if run_files.run_ids_in(folder / "rows"):
                raise ValueError(
                    f"{folder} holds rows of unknown origin, as its {SETTINGS_FILE} is gone. "
                    "Restore that file, or use another folder."
                )
        elif not exist_ok:
            raise FileExistsError(
                f"{folder} already holds a store. Pass exist_ok=True to add to it, use "
                "ActivationStore.open, or choose another folder."
            )
        if (layers := settings.get("layers")) is not None:
            settings["layers"] = sorted(layers)
        merge_settings(folder, StoreSettings.model_validate(settings))
        return cls(folder)

    @property
    def settings(self) -> StoreSettings:
        """The model, revision, tokenizer, layers, stride and options of every run."""
        if self._settings.dtype is None:  # another process may have added the first run
            self._settings = read_settings(self.path)
        return self._settings

    @property
    def layers(self) -> tuple[int, ...]:
        """The stored layers, sorted."""
        return self.settings.layers or ()

    @property
    def site(self) -> Site:
        """Where in each layer the rows were read."""
        return self.settings.site or "residual"

    @property
    def is_pooled(self) -> bool:
        """Whether each row is the mean over a step's tokens of one kind."""
        return bool((self.settings.options or {}).get("pool"))

    @property
    def has_logprobs(self) -> bool:
        """Whether it was recorded with `logprobs=True`."""
        return bool((self.settings.options or {}).get("logprobs"))

    @property
    def width(self) -> int:
        """The width of a row, or 0 before the first run."""
        return self.settings.width or 0

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the stored rows."""
        dtype: torch.dtype = getattr(torch, self.settings.dtype or "float32")
        return dtype

    @property
    def stride(self) -> int | None:
        """Every how many generated tokens a row was taken, if that is known."""
        return self.settings.stride

    @property
    def model(self) -> str | None:
        """The model's name, if that is known."""
        return self.settings.model

    @property
    def model_fingerprint(self) -> str | None:
        """A digest of the model's weights, if that is known."""
        return self.settings.model_fingerprint

    @property
    def run_ids(self) -> list[str]:
        """The stored runs, sorted. It lists the folder, so in a loop use `run_id in store`."""
        return run_files.run_ids_in(self.path / "rows")

    @property
    def skipped(self) -> list[str]:
        """The runs that were left out for being too long. `info` gives the limit."""
        return [i for i in run_files.run_ids_in(self.path / "skipped") if i not in self]

    def info(self, run_id: str) -> RunInfo:
        """How a stored or skipped run was recorded: its rendering, and whether it was cut."""
        if run_id not in self and (marker := self._file(run_id, "skipped")).exists():
            return run_files.read_run(marker)[0].info
        return self._read(run_id)[0].info

    def rows(self, run_id: str, layer: int) -> Float[torch.Tensor, "row d"]:
        """A run's rows at one layer, on the CPU and in the stored dtype."""
        if layer not in self.layers:
            raise ValueError(f"The store at {self.path} has layers {self.layers}, not {layer!r}.")
        return self._read(run_id, f"layer.{layer}")[1][f"layer.{layer}"]

    def steps(self, run_id: str) -> Int[np.ndarray, " row"]:
        """The step of each row. It never decreases."""
        return self._read(run_id, "steps")[1]["steps"].numpy()

    def positions(self, run_id: str) -> Int[np.ndarray, " row"]:
        """The index of each row's last token in its step's context, or -1 if `add` was not told."""
        return self._read(run_id, "positions")[1]["positions"].numpy()

    def kinds(self, run_id: str) -> Shaped[np.ndarray, " row"] | None:
        """Each row's kind: "reasoning", "content" or "action".

        It is None if the run has none, since release 0.2 recorded it or `add` was not told.
        """
        kinds = self._read(run_id, "kinds")[1].get("kinds")
        return None if kinds is None else np.array(KINDS)[kinds.numpy()]

    def counts(self, run_id: str) -> Int[np.ndarray, " row"]:
        """How many tokens each row is the mean of. It is 1 unless the store is pooled."""
        tensors = self._read(run_id, "steps", "counts")[1]
        return tensors.get("counts", torch.ones_like(tensors["steps"])).numpy()

    def logprobs(self, run_id: str) -> Confidence | None:
        """Each generated token's log-probability and entropy; None without `logprobs=True`."""
        if not (tensors := self._read(run_id, "token_counts", "confidence")[1]):
            return None
        steps = torch.repeat_interleave(tensors["token_counts"])
        return Confidence(steps.numpy(), *tensors["confidence"].T.numpy())

    def row_texts(self, run_id: str) -> list[str] | None:
        """The generated text, cut into one piece a row; None if the rows came through `add`."""
        texts = self._read(run_id, "texts")[1].get("texts")
        return None if texts is None else json.loads(texts.numpy().tobytes())

    def add(
        self,
        run_id: str,
        rows: Mapping[int, torch.Tensor | ArrayLike],
        *,
        steps: torch.Tensor | ArrayLike,
        positions: torch.Tensor | ArrayLike | None = None,
        kinds: Sequence[str] | None = None,
    ) -> None:
        """Store activations that were made elsewhere, in the dtype that they come in.

        Args:
            run_id: The id of the run that they belong to.
            rows: For each layer, a tensor or array of shape [row, d].
            steps: The step of each row, counted from 0, in order.
            positions: The token position of each row.
            kinds: The kind of each row: "reasoning", "content" or "action".
        """
        if not isinstance(run_id, str) or not run_id:
            raise ValueError(f"A run's id must be a non-empty string, not {run_id!r}.")
        if run_id in self:
            raise ValueError(
                f"Duplicate run id: {run_id!r} is already in the store at {self.path}. "
                "To replace it, call `remove` first."
            )
        details = {} if kinds is None else {"kinds": kind_numbers(kinds, f"Run {run_id!r}'s kinds")}
        self.write(RunInfo(run_id=run_id), rows, steps, positions, details)

    def write(
        self,
        info: RunInfo,
        rows: Mapping[int, torch.Tensor | ArrayLike],
        steps: torch.Tensor | ArrayLike,
        positions: torch.Tensor | ArrayLike | None,
        details: Mapping[str, np.ndarray],
    ) -> None:
        """Store or replace a run with all that a recorder knows of it. Users want `add`."""
        tensors, shape = checked_tensors(info.run_id, rows, steps, positions)
        tensors |= {name: torch.tensor(array) for name, array in details.items()}
        if len(tensors.get("kinds", tensors["steps"])) != len(tensors["steps"]):
            raise ValueError(f"Run {info.run_id!r} needs one kind for each of its rows.")
        if not shape.known().items() <= self._settings.known().items():
            self._settings = merge_settings(self.path, shape)
        run_files.write_run(self._file(info.run_id), info, tensors)
        self._file(info.run_id, "skipped").unlink(missing_ok=True)

    def skip(self, info: RunInfo) -> None:
        """Remember that a run was left out for being too long."""
        run_files.write_run(self._file(info.run_id, "skipped"), info, {})

    def remove(self, run_id: str) -> None:
        """Delete a run's rows, so that it can be recorded or added again."""
        self._existing_file(run_id).unlink()

    def verify(self, run_id: str) -> RunInfo:
        """Read all of a run's file, and raise `DamagedFileError` if it has changed."""
        return self._read(run_id, *self._read(run_id)[0].checksums)[0].info

    def check_matches(self, runs: Iterable[Trajectory]) -> None:
        """Raise a ValueError unless the store holds the rows of these very runs."""
        faults: dict[str, list[str]] = {}
        for run in runs:
            if fault := self._mismatch(run):
                faults.setdefault(fault, []).append(run.id)
        if faults:
            listing = "; ".join(f"{len(ids)} {fault}: {ids[:5]}" for fault, ids in faults.items())
            raise ValueError(
                f"The store at {self.path} does not match the runs: {listing}. Record these runs "
                "(after `store.remove(run_id)`, if they are there), or filter them out."
            )

    def fingerprint(self, run_ids: Iterable[str]) -> str:
        """A digest that changes whenever the rows of these runs do."""
        # Checkpoints hold this digest, so what release 0.2 did not know is left out at its default.
        later = {"site"} if self.site == "residual" else None
        digest = hashlib.sha256(self.settings.model_dump_json(exclude=later).encode())
        for run_id in run_ids:
            checksums = self._read(run_id)[0].checksums if run_id in self else None
            digest.update(json.dumps([run_id, checksums], sort_keys=True).encode())
        return digest.hexdigest()[:32]

    def _characters_read(self, run_id: str) -> list[int]:
        """How much of its piece of `row_texts` each row is known to have read."""
        tensors = self._read(run_id, "steps", "characters_read")[1]
        return tensors.get("characters_read", torch.zeros_like(tensors["steps"])).tolist()

    def _mismatch(self, run: Trajectory) -> str | None:
        path = self._file(run.id, "rows" if run.id in self else "skipped")
        if not path.exists():
            return "missing from it"
        header, tensors = run_files.read_run(path, ["steps"])
        info = header.info
        if info.content_hash:
            contents = run.contents
            # A run that holds only labels may stand for the recorded one.
            has_text = contents.messages or contents.tokens
            # Release 0.2 did not read the ids in these formats, and rendered such runs.
            may_lack_ids = str(run.metadata.get("format")).startswith(("mini-swe-agent", "atif"))
            forms = [contents, replace(contents, tokens=None)][: 1 + may_lack_ids]
            if info.n_steps != run.n_steps or (
                has_text and info.content_hash not in map(run_files.content_hash, forms)
            ):
                return "changed since recording"
        if tensors and (tensors["steps"] >= run.n_steps).any():
            return "with rows at steps that the run lacks"
        return None

    def _file(self, run_id: str, folder: str = "rows") -> Path:
        check_type("run_id", run_id, str, "a run's id, such as `run.id`")
        return self.path / folder / run_files.file_name(run_id)

    def _existing_file(self, run_id: str) -> Path:
        if not (path := self._file(run_id)).exists():
            raise KeyError(f"The store at {self.path} has no run {run_id!r}.")
        return path

    def _read(self, run_id: str, *names: str) -> tuple[Header, dict[str, torch.Tensor]]:
        return run_files.read_run(self._existing_file(run_id), names)

    def __contains__(self, run_id: object) -> bool:
        return isinstance(run_id, str) and self._file(run_id).exists()

    def __len__(self) -> int:
        return len(self.run_ids)

    def __repr__(self) -> str:
        site = f"site={self.site!r}, " * (self.site != "residual")
        rows = "pool='step'" if self.is_pooled else f"stride={self.stride}"
        return (
            f"ActivationStore({str(self.path)!r}, runs={len(self)}, model={self.model!r}, "
            f"layers={self.layers}, {site}width={self.width}, {rows})"
        )


def check_store(store: object) -> None:
    wanted = "an ActivationStore, such as `record` or `ActivationStore.open(path)` gives"
    check_type("store", store, ActivationStore, wanted)
