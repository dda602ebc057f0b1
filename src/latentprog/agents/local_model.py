"""A transformers model in this process, as the driver of an agent."""

import copy
import random
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

from latentprog._arguments import as_int, check_type
from latentprog._files import PathLike
from latentprog.agents.sampler import Sampler, sampling_filters
from latentprog.agents.tool_calls import ToolCalling
from latentprog.recording.handle import ModelHandle
from latentprog.recording.loading import Tokenizer
from latentprog.recording.models import Model, Writer
from latentprog.recording.origin import Origin, logits_of
from latentprog.trajectories.tokens import vocabulary_hash


class LocalModel(Writer):
    """A transformers model for `generate_runs`. Its runs keep the ids that it saw and wrote.

    Forward hooks on the model stay in effect. They see each prompt on its own, as [1, token, d],
    and then one token of every run that is writing, as [run, 1, d].

    Args:
        model: A name on the Hugging Face Hub, a folder, or a loaded model in evaluation mode.
            A name's weights load on first use.
        tokenizer: One with a chat template, or its name. By default, the model's own.
        temperature: 0 is greedy.
        top_k: Sample among this many of the likeliest tokens.
        top_p: Sample among the likeliest tokens that have this probability together.
        max_new_tokens: A reply is cut off at this length.
        seed: With a run's id, it decides that run's random draws.
        reply_prefix: Text that every reply is made to start with. It counts as prompt.
        stop: A regular expression. A reply ends as soon as what it wrote contains a match.
        template_options: Variables for the chat template, such as `enable_thinking`.
        tool_calls: Whether the model drives a `Shell` with its own tool calls, or with fenced
            commands. By default it calls tools if its chat template has them in a known form.
    """

    def __init__(
        self,
        model: PathLike | Model,
        tokenizer: PathLike | Tokenizer | None = None,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        max_new_tokens: int = 4096,
        seed: int = 0,
        reply_prefix: str = "",
        stop: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        tool_calls: bool | None = None,
    ) -> None:
        self.max_new_tokens = as_int("max_new_tokens", max_new_tokens, 1)
        check_type("stop", stop, str | None, 'one regular expression, such as "END|```"')
        check_type("tool_calls", tool_calls, bool | None, "True, False or None")
        self._sampling = temperature, top_k, top_p
        sampling_filters(*self._sampling)  # refuses bad settings before any weights are loaded
        self._handle = ModelHandle(model)
        outline = self._handle.outline
        self.name = outline.name
        if outline.model.training:
            raise ValueError(f"{self.name} is in training mode. Call `model.eval()` first.")
        self.tokenizer: Any = self._handle.tokenizer(tokenizer)
        if not self.tokenizer.chat_template:
            raise ValueError(
                f"The tokenizer of {self.name} has no chat template. Use an instruction-tuned "
                "model, or set `tokenizer.chat_template`."
            )
        self.seed = seed
        self.reply_prefix = reply_prefix
        self.context_length = outline.context_length or sys.maxsize
        self.vocabulary_hash = vocabulary_hash(self.tokenizer.get_vocab())
        self._stop = None if stop is None else re.compile(stop, re.DOTALL)
        self._template_options = dict(template_options or {})
        self.tool_calls = tool_calls
        if tool_calls and not self._calling.response_template:
            raise ValueError(
                f"The tool calls of {self.name} cannot be parsed: its chat template writes none, "
                "or in an unknown form. Set `tokenizer.response_template`, or leave out tool_calls."
            )

    @cached_property
    def _calling(self) -> ToolCalling:
        return ToolCalling(self.tokenizer, self._template_options)

    @property
    def calls_tools(self) -> bool:
        """Whether the model's actions in a `Shell` are its own tool calls."""
        if self.tool_calls is None:
            return self._calling.is_offered and self._calling.response_template is not None
        return self.tool_calls

    @property
    def model(self) -> Any:
        """The transformers model."""
        return self._handle.stream.model

    @cached_property
    def sampler(self) -> Sampler:
        """What samples the replies. `sampler.can_batch` tells whether runs share a batch."""
        return Sampler(self.model, *self._sampling)

    @cached_property
    def end_ids(self) -> set[int]:
        """The tokens that end a reply."""
        ends = self.model.generation_config.eos_token_id
        return {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

    @property
    def settings(self) -> dict[str, Any]:
        """What a resumed job must share: the model's fingerprint, and how it is sampled."""
        return {"model_fingerprint": self._handle.stream.fingerprint} | self._options

    @property
    def _origin(self) -> Origin:
        stream = self._handle.stream
        stream._check_adapters()
        return Origin.of(stream, self.tokenizer, partial(logits_of, stream))

    @property
    def _options(self) -> dict[str, Any]:
        return {
            **dict(zip(("temperature", "top_k", "top_p"), self._sampling, strict=True)),
            "max_new_tokens": self.max_new_tokens,
            "seed": self.seed,
            "reply_prefix": self.reply_prefix,
            "stop": self._stop and self._stop.pattern,
            "template_options": self._template_options,
        }

    def _draws(self, run_id: str) -> random.Random:
        return random.Random(f"{self.seed} {run_id}")

    def for_workers(self) -> Self:
        """A copy without weights, which loads them again in a cluster's worker."""
        model = copy.copy(self)
        model._handle = self._handle.for_workers()
        vars(model).pop("sampler", None)
        return model

    @property
    def writing(self) -> tuple[str, ...]:
        """For use in a forward hook: the run id of each row, or () while a prompt is being read."""
        return self.sampler.writing

    @property
    def written(self) -> tuple[int, ...]:
        """Beside `writing`: each row's reply length so far. At 0 it reads the end of its prompt."""
        return self.sampler.written

    def render(self, messages: Sequence[Mapping[str, Any]], calls_tools: bool = False) -> str:
        """The text that the next reply continues, with or without tools on offer."""
        if calls_tools:
            return self._calling.render(messages) + self.reply_prefix
        chat = [{"role": message["role"], "content": message["content"]} for message in messages]
        text: str = self.tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, **self._template_options
        )
        return text + self.reply_prefix

    def encode(self, text: str) -> list[int]:
        """A text's ids, with no special token added."""
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        return ids

    def decode(self, ids: list[int]) -> str:
        """The text of some ids, special tokens included."""
        text: str = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text

    def ends(self, reply: list[int]) -> bool:
        """Whether the model has finished this reply."""
        stopped = self._stop and self._stop.search(self.decode(reply))
        return reply[-1] in self.end_ids or bool(stopped)

    def __repr__(self) -> str:
        return f"LocalModel({self.name!r}, temperature={self._sampling[0]}, seed={self.seed})"
