"""One run's exchange with a local model, in the form that mini-swe-agent's loop calls."""

import re
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from jinja2 import Template
from pydantic import BaseModel

from latentprog.agents.mini import (
    ChatMessage,
    FormatError,
    end_of_run,
    format_toolcall_observation_messages,
    parse_regex_actions,
    parse_toolcall_actions,
)
from latentprog.agents.sampler import RunCache
from latentprog.agents.tool_calls import ToolCalling
from latentprog.trajectories.tokens import RecordedTokens, StepTokens, common_prefix_length

if TYPE_CHECKING:
    from latentprog.agents.local_model import LocalModel


class ConversationConfig(BaseModel):
    """How replies are parsed and answered. The names are those of mini-swe-agent's text models."""

    model_name: str
    action_regex: str = r"```mswea_bash_command\s*\n(.*?)\n```"
    observation_template: str
    format_error_template: str


class Conversation:
    """mini-swe-agent's `Model` protocol for one run. `tokens` is what the model saw and wrote."""

    def __init__(
        self, model: "LocalModel", run_id: str, config: ConversationConfig, calls_tools: bool
    ) -> None:
        self.config = config
        self._calling = model._calling if calls_tools else None
        self._model = model
        self._context = RunCache(run_id)
        self._rng = model._draws(run_id)
        self._steps: list[StepTokens] = []
        # The last prompt and reply: as sampled, and as the tokenizer would encode their text.
        self._sampled: list[int] = []
        self._encoded: list[int] = []

    @property
    def tokens(self) -> RecordedTokens:
        return RecordedTokens(
            tuple(self._steps), self._model.tokenizer.name_or_path, self._model.vocabulary_hash
        )

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The definitions that the model was given."""
        return self._calling.tools if self._calling else []

    def query(self, messages: list[ChatMessage], **kwargs: Any) -> ChatMessage:
        """Sample a reply. A malformed one is returned too, without actions, and so is a step."""
        model, context = self._model, self._context
        text = model.render(messages, self._calling is not None)
        prompt = model.encode(text)
        if prompt[: len(self._encoded)] == self._encoded:
            # Sampled ids need not be the usual encoding of their text; the model goes on from them.
            prompt = self._sampled + prompt[len(self._encoded) :]
        room = min(model.max_new_tokens, model.context_length - len(prompt))
        if room < 1:
            raise end_of_run("ContextWindowExceeded")
        generated = model.sampler.sample(
            context, prompt, self._rng, lambda ids: len(ids) == room or model.ends(ids)
        )
        kept = common_prefix_length(self._sampled, prompt)
        self._steps.append(
            StepTokens(kept, prompt[kept:], generated, context.logprobs, context.entropies)
        )
        self._sampled = prompt + generated
        self._encoded = model.encode(text + model.decode(generated))
        written = generated[:-1] if generated[-1] in model.end_ids else generated
        content = model.reply_prefix + model.decode(written)
        prompt_text = text.removesuffix(model.reply_prefix)
        variables = {"finish_reason": "stop" if model.ends(generated) else "length"}
        try:
            if self._calling:
                return self._with_calls(self._calling, prompt_text, content, variables)
            # A command that the model only considers while it thinks must not run. Some templates
            # open the thought themselves.
            whole = "<think>" * prompt_text.rstrip().endswith("<think>") + content
            visible = re.sub(r"\A\s*<think>.*?(</think>|\Z)", "", whole, flags=re.DOTALL)
            extra: dict[str, Any] = {"actions": self._fenced(visible, variables)}
        except FormatError as error:
            extra = {"actions": [], "format_error": error.messages[0]["content"]}
        return {"role": "assistant", "content": content, "extra": extra}

    def _fenced(self, text: str, variables: dict[str, str]) -> list[dict[str, Any]]:
        return parse_regex_actions(
            text,
            action_regex=self.config.action_regex,
            format_error_template=self.config.format_error_template,
            template_kwargs=variables,
        )

    def _with_calls(
        self, calling: ToolCalling, prompt: str, content: str, variables: dict[str, str]
    ) -> ChatMessage:
        """The message of a reply that has actions, or else a FormatError."""
        complaint = self.config.format_error_template
        try:
            message = calling.parse(prompt, content, len(self._steps) - 1)
        except ValueError as error:
            text = Template(complaint).render(variables, error=f"Malformed tool call: {error}")
            raise FormatError({"role": "user", "content": text}) from error
        # A user's own prompts may ask for a fenced command, even of a model that calls tools.
        if not message["tool_calls"] and re.search(
            self.config.action_regex, message["content"], re.DOTALL
        ):
            actions = self._fenced(message["content"], variables)
        else:
            calls = [
                SimpleNamespace(id=call["id"], function=SimpleNamespace(**call["function"]))
                for call in message["tool_calls"]
            ]
            actions = parse_toolcall_actions(
                calls, format_error_template=complaint, template_kwargs=variables
            )
        return message | {"extra": {"actions": actions}}

    def format_message(self, **message: Any) -> ChatMessage:
        return message

    def format_observation_messages(
        self,
        message: ChatMessage,
        outputs: list[dict[str, Any]],
        template_vars: dict[str, Any] | None = None,
    ) -> list[ChatMessage]:
        if "format_error" in message["extra"]:
            return [{"role": "user", "content": message["extra"]["format_error"]}]
        observations: list[ChatMessage] = format_toolcall_observation_messages(
            actions=message["extra"]["actions"],
            outputs=outputs,
            observation_template=self.config.observation_template,
            template_vars=template_vars,
        )
        return observations

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        return self.config.model_dump()

    def serialize(self) -> dict[str, Any]:
        return {"info": {"config": {"model": self.config.model_dump()}}}
