"""The token ids and log-probabilities in a server's chat responses: vLLM's and SGLang's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from latentprog.trajectories.tokens import RecordedTokens, StepTokens, common_prefix_length


class Turn(NamedTuple):
    prompt: list[int]
    generated: list[int]
    logprobs: list[float | None] | None


def turn_of(response: Any) -> Turn | None:
    """A response's ids. None if it has none, or if they are not as many as its `usage` says."""
    if not isinstance(response, Mapping) or not response.get("choices"):
        return None
    choice = response["choices"][0]
    # litellm moves the fields that it does not know.
    places = [choice, choice.get("provider_specific_fields") or {}, response]
    prompt, generated = (
        next((place[name] for place in places for name in names if place.get(name)), None)
        for names in (["prompt_token_ids"], ["token_ids", "response_token_ids"])
    )
    if not (prompt and generated and fits_usage(response, prompt, generated)):
        return None
    logprobs = [entry["logprob"] for entry in logprob_entries(response)]
    return Turn(prompt, generated, logprobs if len(logprobs) == len(generated) else None)


def logprob_entries(response: Mapping[str, Any]) -> list[dict[str, Any]]:
    return list((response["choices"][0].get("logprobs") or {}).get("content") or ())


def fits_usage(response: Mapping[str, Any], prompt: list[int], generated: list[int]) -> bool:
    usage = response.get("usage") or {}
    counts = {"prompt_tokens": len(prompt), "completion_tokens": len(generated)}
    return all((usage.get(name) or count) == count for name, count in counts.items())


class TokenLog:
    """A run's turns, each kept as a change to the one before.

    Attributes:
        first_gap: The first step that came without ids. A run then has none at all.
    """

    def __init__(self, model: str | None) -> None:
        self._model = model
        self._steps: list[StepTokens] = []
        self._latest: list[int] = []
        self.first_gap: int | None = None

    def add(self, turn: Turn | None) -> None:
        if self.first_gap is not None:
            return
        if turn is None:
            self.first_gap = len(self._steps)
            return
        kept = common_prefix_length(self._latest, turn.prompt)
        self._steps.append(StepTokens(kept, turn.prompt[kept:], turn.generated, turn.logprobs))
        self._latest = turn.prompt + turn.generated

    @property
    def tokens(self) -> RecordedTokens | None:
        if self.first_gap is not None or not self._steps:
            return None
        return RecordedTokens(tuple(self._steps), self._model)
