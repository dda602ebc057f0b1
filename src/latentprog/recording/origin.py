"""What computed some rows or runs. Every resume compares it with the model at hand.

A list of settings always misses a change, such as a hook or an edited attribute. So an origin also
holds a sketch of what the model does with a few fixed tokens.
"""

import hashlib
import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from pydantic import BaseModel

from latentprog._files import StoredFormat, read_json, write_text
from latentprog._provenance import is_same_model
from latentprog.recording.models import ResidualStream, examining

ORIGIN_FORMAT = StoredFormat("latentprog.origin", 1)
ORIGIN_FILE = "origin.json"

# Stored origins depend on these.
N_TOKENS, SKETCH_WIDTH = 8, 8
SAMPLE_TEXT = "Fix  THE bug:\r\n\tdef f(x_1): return 12345.6  # Ça ﬁnit 漢字 🙂\n"

# Other devices and kernels round differently, and in half precision some tokens change experts.
SINGLE_TOLERANCE, HALF_TOLERANCE = 1e-3, 0.08

States = Float[torch.Tensor, "part token d"]


class Origin(BaseModel, frozen=True):
    """A model as it computes now.

    Attributes:
        model_fingerprint: `ResidualStream.fingerprint`, or "" if only a server has the weights.
        edits: `ResidualStream.edits`.
        behaviour: [part, token, 8]: random projections of its states, or logits, on fixed tokens.
        is_half: Whether they were computed in half precision.
        hooks: A rough digest of a user's hooks, which may act only on other tokens, or "".
        tokenization: A digest of the tokenizer's ids for a fixed text.
        date: The time that chat templates are told, for all the runs of a store.
    """

    model_fingerprint: str
    edits: list[str]
    behaviour: list[list[list[float]]]
    is_half: bool
    hooks: str
    tokenization: str
    date: datetime | None = None

    @classmethod
    def of(
        cls,
        stream: ResidualStream,
        tokenizer: Any,
        compute: Callable[[Int[np.ndarray, "1 token"]], States],
        has_weights: bool = True,
    ) -> Self:
        """Examine a model, which `compute` runs on some token ids."""
        size = min(tokenizer.vocab_size, getattr(stream.config, "vocab_size", tokenizer.vocab_size))
        ids = (11 + 37 * np.arange(min(N_TOKENS, stream.context_length or N_TOKENS))) % size
        with examining():
            states = compute(ids[None])
        # NumPy promises that this generator's draws never change.
        directions = np.random.RandomState(0).standard_normal((states.shape[-1], SKETCH_WIDTH))
        sketch = np.nan_to_num(states.cpu().double().numpy(), posinf=0, neginf=0) @ directions
        encoded = json.dumps(tokenizer.encode(SAMPLE_TEXT, add_special_tokens=False))
        dtypes = {states.dtype, *(weight.dtype for weight in stream.blocks[0].parameters())}
        return cls(
            model_fingerprint=stream.fingerprint if has_weights else "",
            edits=stream.edits,
            behaviour=np.char.mod("%.6g", sketch).astype(float).tolist(),
            is_half=min(dtype.itemsize for dtype in dtypes) < 4,
            hooks=_digest_of(stream._foreign_hooks),
            tokenization=hashlib.sha256(encoded.encode()).hexdigest()[:16],
        )

    def check_continues(self, stored: "Origin", refusal: str) -> None:
        """Refuse to add to, or to hand back, work that came from another computation."""
        if not is_same_model((None, stored.model_fingerprint), (None, self.model_fingerprint)):
            cause = "the model's weights, blocks, activation functions or adapters differ"
        elif stored.edits != self.edits:
            cause = f"the edits that are on were {stored.edits} there, but are {self.edits} here"
        elif stored.tokenization != self.tokenization:
            cause = "the tokenizer gives other ids"
        else:
            then, now = (torch.tensor(each.behaviour) for each in (stored, self))
            if not (share := disagreement(then, now, stored.is_half or self.is_half)):
                return
            cause = (
                f"with the same weights, the model's outputs differ by {share:.1%}, as hooks, "
                "adapters or a changed config make them"
            )
        raise ValueError(f"{refusal}: {cause}. Use the same model to resume, or another folder.")

    def save(self, folder: Path) -> None:
        stored = ORIGIN_FORMAT.tag | self.model_dump(mode="json")
        write_text(folder / ORIGIN_FILE, json.dumps(stored))

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """A folder's origin, or None if it has none, as those of release 0.2 do not."""
        if not (path := folder / ORIGIN_FILE).exists():
            return None
        stored = read_json(path, ORIGIN_FORMAT)
        try:
            return cls.model_validate(stored)
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}") from error


def _digest_of(hooks: list[Any]) -> str:
    """Of their code, and the numbers that they name. It only says when to look more closely."""
    parts: list[object] = []
    for hook in hooks:
        named = [*getattr(hook, "args", ()), *getattr(hook, "keywords", {}).values()]
        function = getattr(hook, "func", hook)
        named += getattr(getattr(function, "__self__", function), "__dict__", {}).values()
        if code := getattr(function, "__code__", None):
            named += [*code.co_consts, *(function.__defaults__ or ())]
            with suppress(ValueError, TypeError):  # It names a variable that is not yet set.
                outer = inspect.getclosurevars(function)
                named += [*outer.nonlocals.values(), *outer.globals.values()]
        parts += [code and code.co_code, *(x for x in named if isinstance(x, int | float))]
        arrays = (x for x in named if isinstance(x, torch.Tensor | np.ndarray))
        parts += (str(array.flatten()[:64].tolist()) for array in arrays)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16] if hooks else ""


def logits_of(stream: ResidualStream, ids: Int[np.ndarray, "1 token"]) -> States:
    """What a model would write next. A second pass has one token, as a step of decoding does."""
    tokens = torch.tensor(ids, device=stream.device)
    positions = torch.arange(ids.shape[1], device=stream.device)[None]
    with stream.evaluating(), torch.compiler.set_stance("force_eager"):
        outputs = [
            stream.model(input_ids=tokens[:, :n], position_ids=positions[:, :n], use_cache=False)
            for n in (None, 1)
        ]
    logits = torch.cat([output.logits for output in outputs], dim=1)
    return logits - logits.mean(-1, keepdim=True)


def disagreement(stored: States, again: States, is_half: bool) -> float:
    """By what share two computations of some rows differ, or 0 if rounding explains it."""
    if stored.shape != again.shape:
        return 1.0
    stored, again = stored.double(), again.double()
    shares = (stored - again).norm(dim=-1) / stored.norm(dim=-1).clamp(min=1e-30)
    share = float(np.quantile(shares.numpy(), 0.5 if is_half else 0.9, axis=-1).max())
    return share if share > (HALF_TOLERANCE if is_half else SINGLE_TOLERANCE) else 0.0
