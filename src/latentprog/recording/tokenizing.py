"""Between text and token ids, with the character at which each token starts."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int
from tokenizers.decoders import DecodeStream


@dataclass(frozen=True)
class Tokenized:
    """A text, its ids, and each token's first and past-the-last character."""

    text: str
    ids: Int[np.ndarray, " token"]
    offsets: Int[np.ndarray, "token 2"]
    separators: tuple[int, ...] = ()  # the positions of the codec's separators


NOTHING = Tokenized("", np.empty(0, np.int32), np.empty((0, 2), np.int32))
# A cut in the text changes only the tokens just before it.
TOKENS_PAST_LIMIT = 1024


class Codec:
    """A tokenizer that does not tokenize again what a text shares with an earlier one."""

    def __init__(self, tokenizer: Any) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise ValueError(
                f"Recording needs a tokenizer with character offsets, which "
                f"{type(tokenizer).__name__} lacks. Use latentprog.recording.load_tokenizer(name)."
            )
        self.tokenizer = tokenizer
        self.reported: set[str] = set()  # the faults of its chat template that were warned of
        # The text is split at these tokens before anything else, so what follows one of them is
        # tokenized the same whatever precedes it.
        self.separators = [
            token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip() and not (token.normalized or token.single_word)
        ]

    def encode(
        self, text: str, earlier: Tokenized = NOTHING, limit: int | None = None
    ) -> Tokenized:
        """The same ids as `tokenizer(text)` gives, without added BOS or EOS.

        Well past `limit` tokens, the rest of the text is left out: a tokenizer takes some hundred
        bytes for each character.
        """

        def is_lost(position: int) -> bool:
            return not text.startswith(earlier.text[: earlier.offsets[position, 1]])

        marks = earlier.separators
        # Most texts share all but the last few.
        low = len(marks) - 4 if len(marks) > 4 and not is_lost(marks[-4]) else 0
        n_shared = bisect_left(marks, True, low, key=is_lost)
        kept = marks[n_shared - 1] if n_shared else 0
        start = int(earlier.offsets[kept, 0]) if n_shared else 0
        enough = len(text) if limit is None else max(limit - kept, 0) + TOKENS_PAST_LIMIT
        length = 4 * enough
        while True:
            # One character for one: a lone surrogate, from a cut emoji, has no UTF-8 form.
            tail = text[start : start + length].encode(errors="replace").decode()
            new = self.tokenizer(
                tail, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            if start + length >= len(text) or len(new["input_ids"]) > enough:
                break
            length *= 2
        ids = np.array(new["input_ids"], np.int32)
        offsets = np.array(new["offset_mapping"], np.int32).reshape(-1, 2) + start
        found = kept + np.flatnonzero(np.isin(ids, self.separators))
        return Tokenized(
            text,
            np.concatenate([earlier.ids[:kept], ids]),
            np.concatenate([earlier.offsets[:kept], offsets]),
            marks[: max(n_shared - 1, 0)] + tuple(found.tolist()),
        )

    def decode(self, ids: Int[np.ndarray, " token"]) -> Tokenized:
        backend = self.tokenizer.backend_tokenizer
        stream = DecodeStream(skip_special_tokens=False)
        lengths = [len(stream.step(backend, token) or "") for token in ids.tolist()]
        bounds = np.cumsum([0, *lengths])
        # A token that holds only the first bytes of a character belongs to that character.
        offsets = np.stack([bounds[:-1], np.maximum(bounds[1:], bounds[:-1] + 1)], axis=1)
        return Tokenized(backend.decode(ids.tolist(), skip_special_tokens=False), ids, offsets)
