"""One run's exchange with a local model, in the form that mini-swe-agent's loop calls."""

import re
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from latentprog.agents.mini import (
    ChatMessage,
    FormatError,
    end_of_run,
    format_observation_messages,
    parse_regex_actions,
)
from latentprog.agents.sampler import RunCache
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

    def __init__(self, model: "LocalModel", run_id: str, config: ConversationConfig) -> None:
        self.config = config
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

    def query(self, messages: list[ChatMessage], **kwargs: Any) -> ChatMessage:
        """Sample a reply. A malformed one is returned too, without actions, and so is a step."""
        model = self._model
        text = model.render(messages)
        prompt = model.encode(text)
        if prompt[: len(self._encoded)] == self._encoded:
            # Sampled ids need not be the usual encoding of their text; the model goes on from them.
            prompt = self._sampled + prompt[len(self._encoded) :]
        room = min(model.max_new_tokens, model.context_length - len(prompt))
        if room < 1:
            raise end_of_run("ContextWindowExceeded")
        generated = model.sampler.sample(
            self._context, prompt, self._rng, lambda ids: len(ids) == room or model.ends(ids)
        )
        kept = common_prefix_length(self._sampled, prompt)
        self._steps.append(StepTokens(kept, prompt[kept:], generated))
        self._sampled = prompt + generated
        self._encoded = model.encode(text + model.decode(generated))
        written = generated[:-1] if generated[-1] in model.end_ids else generated
        content = model.reply_prefix + model.decode(written)
        # Some templates open the thought themselves.
        is_thinking = text.removesuffix(model.reply_prefix).rstrip().endswith("<think>")
        finish_reason = "stop" if model.ends(generated) else "length"
        extra = self._parse("<think>" * is_thinking + content, finish_reason)
        return {"role": "assistant", "content": content, "extra": extra}

    def _parse(self, content: str, finish_reason: str) -> dict[str, Any]:
        # A command that the model only considers while it thinks must not run.
        visible = re.sub(r"\A\s*<think>.*?(</think>|\Z)", "", content, flags=re.DOTALL)
        try:
            actions = parse_regex_actions(
                visible,
                action_regex=self.config.action_regex,
                format_error_template=self.config.format_error_template,
                template_kwargs={"finish_reason": finish_reason},
            )
        except FormatError as error:
            return {"actions": [], "format_error": error.messages[0]["content"]}
        return {"actions": actions}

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
        observations: list[ChatMessage] = format_observation_messages(
            outputs,
            observation_template=self.config.observation_template,
            template_vars=template_vars,
        )
        return observations

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        return self.config.model_dump()

    def serialize(self) -> dict[str, Any]:
        return {"info": {"config": {"model": self.config.model_dump()}}}
