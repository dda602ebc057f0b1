"""A transformers model in this process, as the driver of an agent."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from latentprog.agents.sampler import Sampler
from latentprog.recording.loading import load_model, load_tokenizer
from latentprog.recording.models import ResidualStream
from latentprog.trajectories.tokens import vocabulary_hash


class LocalModel:
    """A transformers model for `generate_runs`. Its runs keep the ids that it saw and wrote.

    Forward hooks on the model stay in effect. They see each prompt on its own, as [1, token, d],
    and then one token of every run that is writing, as [run, 1, d].

    Args:
        model: A name on the Hugging Face Hub, a folder, or a loaded model in evaluation mode.
        tokenizer: By default, the one saved with the model. It must have a chat template.
        temperature: 0 is greedy.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the likeliest tokens that have this probability together.
        max_new_tokens: A reply is cut off at this length.
        seed: With a run's id, it decides that run's random draws.
        reply_prefix: Text that every reply is made to start with. It counts as prompt.
        stop: A regular expression. A reply ends as soon as what it wrote contains a match.
        template_options: Variables for the chat template, such as `enable_thinking`.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        max_new_tokens: int = 4096,
        seed: int = 0,
        reply_prefix: str = "",
        stop: str | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
        stream = ResidualStream(
            load_model(model) if isinstance(model, str | os.PathLike) else model
        )
        self.model: Any = stream.model
        self.name = stream.name
        if self.model.training:
            raise ValueError(f"{self.name} is in training mode. Call `model.eval()` first.")
        if tokenizer is None and not self.model.name_or_path:
            raise ValueError(f"{self.name} was not loaded by name, so pass its tokenizer too.")
        self.tokenizer = load_tokenizer(self.name) if tokenizer is None else tokenizer
        if not self.tokenizer.chat_template:
            raise ValueError(
                f"The tokenizer of {self.name} has no chat template. Use an instruction-tuned "
                "model, or set `tokenizer.chat_template`."
            )
        self.max_new_tokens = max_new_tokens
        self.seed = seed
        self.reply_prefix = reply_prefix
        self.context_length = stream.context_length or sys.maxsize
        self.vocabulary_hash = vocabulary_hash(self.tokenizer.get_vocab())
        generation: Any = self.model.generation_config
        ends = generation.eos_token_id
        self.end_ids = {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self.sampler = Sampler(self.model, temperature, top_k, top_p)
        self._stop = None if stop is None else re.compile(stop, re.DOTALL)
        self._template_options = dict(template_options or {})
        self.settings: dict[str, Any] = {
            "model_fingerprint": stream.fingerprint,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "max_new_tokens": max_new_tokens,
            "seed": seed,
            "reply_prefix": reply_prefix,
            "stop": stop,
            "template_options": self._template_options,
        }

    @property
    def writing(self) -> tuple[str, ...]:
        """For use in a forward hook: the run id of each row, or () while a prompt is being read."""
        return self.sampler.writing

    @property
    def written(self) -> tuple[int, ...]:
        """Beside `writing`: each row's reply length so far. At 0 it reads the end of its prompt."""
        return self.sampler.written

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The text that the next reply continues."""
        chat = [{"role": message["role"], "content": message["content"]} for message in messages]
        text: str = self.tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, **self._template_options
        )
        return text + self.reply_prefix

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        return ids

    def decode(self, ids: list[int]) -> str:
        text: str = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text

    def ends(self, reply: list[int]) -> bool:
        """Whether the model has finished this reply."""
        stopped = self._stop and self._stop.search(self.decode(reply))
        return reply[-1] in self.end_ids or bool(stopped)

    def __repr__(self) -> str:
        return (
            f"LocalModel({self.name!r}, temperature={self.sampler.temperature}, seed={self.seed})"
        )
