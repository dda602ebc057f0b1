"""Hidden states from a vLLM server that was started with `extract_hidden_states`."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, lru_cache
from http.client import HTTPException
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from safetensors import SafetensorError, safe_open

from latentprog._arguments import as_int
from latentprog._files import PathLike, as_path
from latentprog._http import ServerRefusal, ask, root_of
from latentprog.recording.contexts import Context, Found, covered, span_sums
from latentprog.recording.forward import Forward
from latentprog.recording.handle import ModelHandle
from latentprog.recording.origin import N_TOKENS

# Neighbouring layers differ by more than this, and other kernels or 8-bit weights by less.
HALF_TOLERANCE, SINGLE_TOLERANCE = 0.12, 0.01
PAUSES_SECONDS = (1, 2, 4, 8, 15, 30)
FILE_SECONDS = 60
HOW_TO_START = "Start it with `extract_hidden_states`, as the manual's page on servers shows."

States = Float[torch.Tensor, "layer token d"]


@dataclass(frozen=True)
class VllmServer:
    """A vLLM server to record from: `ActivationRecorder(VllmServer(url))`.

    The server writes each request's hidden states to a file, which this process must be able to
    read and delete. Its layers are fixed when it starts, and it does not say which they are. So
    the model is also loaded here, on the CPU, and the first tokens of every answer are compared.

    Attributes:
        url: Such as "http://localhost:8000".
        model: The name or folder of the model that it must be serving. By default, the one that
            it says it loaded.
        folder: Where its `shared_storage_path` lies on this machine, if that is another path.
        in_flight: How many requests it is given at once.
        check: False loads no weights here. The recorder's `layers` are then taken on trust, and
            the store knows its model only by name.
        api_key: By default, the variable VLLM_API_KEY.
        timeout: The seconds that one request may take.
    """

    url: str
    _: KW_ONLY
    model: PathLike | None = None
    folder: PathLike | None = None
    in_flight: int = 8
    check: bool = True
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 600

    def __post_init__(self) -> None:
        if not str(self.url).startswith(("http://", "https://")):
            raise ValueError(f"url must be like 'http://localhost:8000', not {self.url!r}.")
        as_int("in_flight", self.in_flight, 1)


class ServerReader:
    """Reads contexts from a server, as `read_contexts` does from a model in this process."""

    def __init__(self, server: VllmServer, layers: Iterable[int] | None) -> None:
        self.server, self._asked_layers = server, layers
        try:
            card = self._ask("/v1/models")["data"][0]
        except OSError as error:
            raise ConnectionError(f"No vLLM server answers at {server.url}: {error}") from error
        self._served_name = card["id"]
        loaded = card.get("root") or card["id"]
        expected = loaded if server.model is None else server.model
        # A folder may have any name, and is known by its weights.
        is_folder = any(os.fspath(name).startswith(("/", ".", "~")) for name in (loaded, expected))
        is_named = not (is_folder and server.check)
        if is_named and Path(expected).name not in {Path(loaded).name, Path(card["id"]).name}:
            raise ValueError(f"{server.url} serves {loaded}, not {expected}.")
        try:
            self.handle = ModelHandle(expected, dtype="auto", device_map="cpu")
        except OSError as error:
            error.add_note(f"{server.url} serves it. Say where it is with VllmServer(model=...).")
            raise
        if layers is None and not server.check:
            raise ValueError("With check=False, give the recorder the server's layers, as layers=.")
        # One token is written after each context.
        self.max_tokens: int | None = card.get("max_model_len") and card["max_model_len"] - 1
        self._lock = Lock()
        self._expected: Callable[[tuple[int, ...]], States] = lru_cache(64)(self._compute_here)

    @cached_property
    def layers(self) -> tuple[int, ...]:
        """The layers that were asked for, or else those that the server gives."""
        if self._asked_layers is not None:
            return self.handle.outline.checked_layers(self._asked_layers)
        ids = np.arange(N_TOKENS) + 11
        return tuple(sorted(self._identify(ids, self._fetch(ids, np.arange(N_TOKENS)))))

    def read(self, contexts: Sequence[Context]) -> Iterator[tuple[int, Found]]:
        """Yield each context's index and rows."""
        depends_on_length = Forward(self.handle.outline, self.layers, None).depends_on_length
        for index, context in enumerate(contexts):
            ids = context.ids if depends_on_length else context.ids[: context.last + 1]
            first = np.arange(min(N_TOKENS, len(ids)))
            wanted = covered(context.spans)
            states = self._fetch(ids, np.concatenate([first, wanted]))
            held = self.layers
            if self.server.check:
                held = self._identify(ids[first], states[:, first])
            if len(held) != len(states) or not set(self.layers) <= set(held):
                gives = f"layers {list(held)}" if self.server.check else f"{len(states)} layers"
                raise ValueError(f"{self.server.url} gives {gives}, not {list(self.layers)}.")
            rows = states[[held.index(layer) for layer in self.layers], len(first) :]
            if context.starts is not None:
                spans = np.searchsorted(wanted, context.spans)
                rows = torch.stack([span_sums(spans, layer[None]) for layer in rows])
            yield index, Found(rows, torch.empty(0, 2))

    def _identify(self, ids: Int[np.ndarray, " token"], states: States) -> tuple[int, ...]:
        """Which of the model's layers each of the server's is."""
        with self._lock:
            expected = self._expected(tuple(ids.tolist()))
        is_half = min(states.itemsize, expected.itemsize) < 4
        if states.shape[1:] == expected.shape[1:]:
            gaps = (states.float()[:, None] - expected.float()).norm(dim=-1)
            shares = (gaps / expected.float().norm(dim=-1)).median(dim=-1).values
            nearest = shares.nan_to_num(torch.inf).min(dim=1)
            if nearest.values.max() <= (HALF_TOLERANCE if is_half else SINGLE_TOLERANCE):
                return tuple(nearest.indices.tolist())
        raise ValueError(
            f"The states that {self.server.url} gives are those of no layer of "
            f"{self.handle.outline.name}. Is it serving another model, or an adapter?"
        )

    def _compute_here(self, ids: tuple[int, ...]) -> States:
        stream = self.handle.stream
        return Forward(stream, range(stream.n_blocks + 1), None).states(np.array([ids]))

    def _fetch(self, ids: Int[np.ndarray, " token"], positions: Int[np.ndarray, " row"]) -> States:
        """The server's states at some positions. Its file, which has them all, is deleted."""
        body = {"model": self._served_name, "prompt": ids.tolist(), "max_tokens": 1}
        answer = self._patiently(body | {"temperature": 0})
        written = str((answer.get("kv_transfer_params") or {}).get("hidden_states_path"))
        if not written.endswith(".safetensors"):
            raise ValueError(f"{self.server.url} gives no hidden states. {HOW_TO_START}")
        folder = self.server.folder
        path = Path(written) if folder is None else as_path(folder) / Path(written).name
        with _opened(path) as file:
            if not {"hidden_states", "token_ids"} <= set(file.keys()):  # so not ours to delete
                raise ValueError(f"{path} holds no hidden states. {HOW_TO_START}")
            try:
                states, read = file.get_tensor("hidden_states"), file.get_tensor("token_ids")
                if len(states) != len(ids) or not np.array_equal(read.numpy(), ids):
                    raise ValueError(
                        f"{self.server.url} was sent {len(ids)} ids, but gave the states of "
                        f"{len(states)} tokens that are not those. Is its vLLM older than 0.30?"
                    )
                rows: States = states[torch.from_numpy(positions)].transpose(0, 1)
                return rows
            finally:
                for left in (path, Path(f"{path}.lock")):
                    left.unlink(missing_ok=True)

    def _patiently(self, body: dict[str, Any]) -> Any:
        """Wait for a server that is restarting."""
        for pause in PAUSES_SECONDS:
            try:
                return self._ask("/v1/completions", body)
            except (OSError, HTTPException, ServerRefusal) as error:
                if isinstance(error, ServerRefusal) and error.status < 500:
                    raise
            time.sleep(pause)
        return self._ask("/v1/completions", body)

    def _ask(self, path: str, body: Any = None) -> Any:
        key = self.server.api_key or os.getenv("VLLM_API_KEY")
        return ask(root_of(self.server.url) + path, body, api_key=key, timeout=self.server.timeout)


def _opened(path: Path) -> Any:
    """The server answers before its file is whole, and holds a lock until it is."""
    import fcntl  # Like vLLM, this does not run on Windows.

    deadline = time.monotonic() + (FILE_SECONDS if path.parent.is_dir() else 0)
    while True:
        with suppress(FileNotFoundError), Path(f"{path}.lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
        try:
            return safe_open(path, framework="pt")
        except (FileNotFoundError, SafetensorError) as error:
            if time.monotonic() >= deadline:
                raise FileNotFoundError(
                    f"The server's file cannot be read at {path} ({error}). Share its "
                    "`shared_storage_path` with this machine, and name it as VllmServer(folder=)."
                ) from error
        time.sleep(0.02)
