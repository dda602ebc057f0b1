"""One run's requests to a model server: its own seeds, and the ids that the server used."""

import logging
import os
import random
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from http.client import HTTPException
from typing import Any

from latentprog._http import ServerRefusal, ask, root_of
from latentprog.agents.mini import BASH_TOOL, ChatMessage, InterruptAgentFlow, end_of_run
from latentprog.trajectories.formats._served import (
    TokenLog,
    Turn,
    fits_usage,
    logprob_entries,
    turn_of,
)

VLLM, SGLANG, LLAMA_CPP = "vllm", "sglang", "llamacpp"

# litellm knows only some of the ways in which servers say this.
_TOO_LONG = re.compile(
    r"(?i)maximum (context|model) length|(exceeds?|longer than).{0,40}context|exceed_context_size"
    r"|context (length|window|size) (is only|exceeded)|max_tokens must be at least 1, got (-|0)"
)
_LLAMA_SAMPLING = re.compile(r"temperature|seed|top_[pk]|min_p|\w+_penalty|logit_bias")


class ServedRun:
    """Takes over the requests of `model`, a mini-swe-agent model that one run has to itself."""

    def __init__(self, model: Any, run_id: str) -> None:
        self._model, self._run_id = model, run_id
        self._given: Mapping[str, Any] = getattr(model.config, "model_kwargs", {})
        provider = model.config.model_name.partition("/")[0]
        url = self._given.get("api_base") or self._given.get("base_url")
        self._url = url or os.getenv(f"{provider.upper()}_API_BASE")
        self._kind = VLLM if provider == "hosted_vllm" else None
        self._has_asked = not self._url
        self._n_answers = 0
        self._latest: Turn | None = None
        self.log = TokenLog(model.config.model_name.partition("/")[2] or provider)
        if hasattr(model, "_query"):  # one request, which the model repeats if it fails
            model._query = partial(self._query, model._query)
            model.abort_exceptions = [*getattr(model, "abort_exceptions", ()), InterruptAgentFlow]

    def keep(self, message: ChatMessage) -> None:
        """Note that the latest answer became a step. mini-swe-agent drops malformed ones."""
        had_gap = self.log.first_gap is not None
        self.log.add(self._latest)
        response = message["extra"].get("response")
        if self._latest and isinstance(response, dict):  # Each holds the whole prompt's ids.
            message["extra"]["response"] = {
                "choices": [{"message": response["choices"][0]["message"]}]
            }
        if self._kind and not had_gap and self.log.first_gap is not None:
            logging.getLogger("latentprog").warning(
                f"The server's token ids for step {self.log.first_gap} of run {self._run_id!r} are "
                "missing or do not add up, so the run keeps none, and a recorder renders it again."
            )

    def _query(self, query: Any, messages: list[ChatMessage], **options: Any) -> Any:
        self._identify()
        options = self._options() | options
        try:
            response = query(messages, **options)
        except Exception as error:
            # This is an outcome of the run: a resumed job would only meet it again.
            is_refusal = getattr(error, "status_code", None) in (400, 413, 422)
            if is_refusal and _TOO_LONG.search(str(error)):
                raise end_of_run("ContextWindowExceeded") from error
            raise
        self._identify()  # It may only just have come up. If it does not say now, it never will.
        self._has_asked = True
        answer = response.model_dump() if hasattr(response, "model_dump") else response
        if self._kind == LLAMA_CPP:
            self._latest = self._llama_turn(messages, {**self._given, **options}, answer)
        else:
            self._latest = turn_of(answer)
        self._n_answers += 1
        return response

    def _identify(self) -> None:
        """Ask which server this is, since others refuse arguments that they do not know."""
        if not self._has_asked:
            with suppress(OSError, HTTPException, ValueError, LookupError, TypeError):
                owner = self._ask("/v1/models", timeout=30)["data"][0]["owned_by"]
                self._kind = owner if owner in (VLLM, SGLANG, LLAMA_CPP) else self._kind
                self._has_asked = True

    def _options(self) -> dict[str, Any]:
        extra = dict(self._given.get("extra_body") or {})
        options: dict[str, Any] = {}
        seed = extra.pop("seed", self._given.get("seed"))
        if seed is not None or self._kind == LLAMA_CPP:
            draws = random.Random(
                None if seed is None else f"{seed} {self._run_id} {self._n_answers}"
            )
            options["seed"] = draws.getrandbits(31)
        if self._kind:
            options |= {"logprobs": self._given.get("logprobs", True)}
            if self._kind == LLAMA_CPP:  # Its ids come with them.
                options |= {"logprobs": True, "top_logprobs": self._given.get("top_logprobs") or 1}
            else:
                extra = {"return_token_ids": True} | extra
        return options | ({"extra_body": extra} if extra or "extra_body" in self._given else {})

    def _llama_turn(
        self, messages: list[ChatMessage], sent: Mapping[str, Any], answer: Mapping[str, Any]
    ) -> Turn | None:
        """llama.cpp's chat answers lack the prompt's ids, and those of parts of a character."""
        extra = sent.get("extra_body") or {}
        tools = {} if hasattr(self._model.config, "action_regex") else {"tools": [BASH_TOOL]}
        chat = [{key: value for key, value in m.items() if value is not None} for m in messages]
        with suppress(ServerRefusal, KeyError):
            text = self._ask("/apply-template", {**extra, **tools, "messages": chat})["prompt"]
            prompt = self._ask("/tokenize", {"content": text, "add_special": True})["tokens"]
            entries, count = logprob_entries(answer), answer["usage"]["completion_tokens"]
            generated = [entry["id"] for entry in entries]
            if len(generated) < count:  # The same seed writes it again, with every id.
                sampling = {name: sent[name] for name in filter(_LLAMA_SAMPLING.fullmatch, sent)}
                again = {"prompt": prompt, "n_predict": count, "return_tokens": True}
                generated = self._ask("/completion", sampling | extra | again)["tokens"]
            logprobs, waiting = [], entries[::-1]
            for token in generated:
                is_listed = waiting and waiting[-1]["id"] == token
                logprobs.append(waiting.pop()["logprob"] if is_listed else None)
            if not waiting and fits_usage(answer, prompt, generated):
                return Turn(prompt, generated, logprobs)
        return None

    def _ask(self, path: str, body: Any = None, timeout: float = 600) -> Any:
        timeout = self._given.get("timeout") or timeout
        key = self._given.get("api_key")
        return ask(root_of(str(self._url)) + path, body, api_key=key, timeout=timeout)
