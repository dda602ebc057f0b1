"""What made a generated run, and whether the job at hand would make it the same way."""

import dataclasses
import re
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from latentprog._provenance import as_stored, check_resumable
from latentprog.agents.actions import Actions, Rewrite
from latentprog.agents.local_model import LocalModel
from latentprog.agents.sampler import RunCache
from latentprog.labeling import EnvironmentChoice, Task
from latentprog.labeling.cache import key_of
from latentprog.recording.origin import Origin
from latentprog.trajectories import Trajectory, TrajectoryDataset

# These of a served model's arguments are stored as they are, and the others only as a digest.
SAMPLING_ARGUMENTS = ("temperature", "top_p", "top_k", "max_tokens", "reasoning_effort", "seed")
# How a server is reached and paid for has no part in its replies.
_TRANSPORT = re.compile(
    r"(?i)api_?(key|base|version)|base_url|header|timeout|retries|secret|password|credential"
    r"|^token$|(session|auth|ad|hf|access)_token|access_key|cost|registry|cache_control"
)
# What release 0.2 did not store.
_NEWER = ("origin", "chat_template", "end_ids", "requests", "cost_limit", "workspace")
TOKENS_WRITTEN_AGAIN = 8


def calls_tools(model: Any, actions: Actions, folder: Path) -> bool:
    """Whether a job's actions are tool calls. Unless it is told, it goes on as its folder began."""
    if not isinstance(model, LocalModel):
        return not hasattr(model.config, "action_regex")
    if isinstance(actions, Rewrite) or not model.calls_tools:
        return False
    stored = None if model.tool_calls else next(folder.glob("*.jsonl.gz"), None)
    runs = TrajectoryDataset.load(stored, progress=False) if stored else ()
    return all("tool_calls" in run.metadata.get("generation", {}) for run in runs)


def model_settings(
    model: Any, actions: Actions, calls_tools: bool, max_steps: int, cost: float
) -> dict[str, Any]:
    """What all the runs of a job share."""
    if isinstance(model, LocalModel):
        origin = model._origin
        settings = model._options | {
            "model_fingerprint": origin.model_fingerprint,
            "origin": origin.model_dump(mode="json"),
            "chat_template": _digest(model.tokenizer.chat_template, model.vocabulary_hash),
            "end_ids": sorted(model.end_ids - {None}),
        }
        if calls_tools:
            settings["tool_calls"] = _digest(model._calling.response_template)
    else:
        arguments = getattr(model.config, "model_kwargs", {})
        settings = {name: arguments[name] for name in SAMPLING_ARGUMENTS if name in arguments}
        config = model.config.model_dump(exclude_defaults=True, exclude={"model_name"})
        requests = _digest(type(model).__name__, _without_transport(config))
        settings |= {"model": model.config.model_name, "requests": requests, "cost_limit": cost}
    return settings | {
        "actions": type(actions).__name__,
        "prompts": _digest(dataclasses.asdict(actions), actions.templates(calls_tools)),
        "max_steps": max_steps,
    }


def task_settings(task: Task, actions: Actions, environment: EnvironmentChoice) -> dict[str, str]:
    """What the agent meets. How a task is graded may change after its runs are made."""
    limits = dataclasses.asdict(task.limits) | {"test_seconds": None}
    given = {"environment_class": environment} if isinstance(environment, str) else environment
    sandbox = [task.workdir, dict(task.env), list(map(str, task.toolchains)), limits]
    return {
        "task": _digest(task.prompt, task.source.fingerprint()),
        "workspace": _digest(sandbox, _without_transport(given), actions.command("", task)),
    }


def check_stored(run: Trajectory, wanted: Mapping[str, Any], path: Path) -> None:
    """Refuse a stored run that this job would not have made."""
    refusal = f"{path} was generated with other settings"
    stored, wanted = dict(run.metadata.get("generation", {})), as_stored(wanted)
    if "workspace" not in stored:
        wanted = {name: value for name, value in wanted.items() if name not in _NEWER}
    origins = [side.pop("origin", None) for side in (stored, wanted)]
    check_resumable(stored, wanted, refusal)
    if all(origins):
        then, now = map(Origin.model_validate, origins)
        now.check_continues(then, refusal)


def is_in_doubt(run: Trajectory, wanted: Mapping[str, Any]) -> bool:
    """Whether only its contents can tell: it is of release 0.2, or a user's hooks have changed."""
    stored = run.metadata.get("generation", {})
    then, now = (side.get("origin", {}).get("hooks") for side in (stored, wanted))
    return run.n_steps > 0 and (then != now or "workspace" not in stored)


def has_commands_of(run: Trajectory, task: Task, actions: Actions) -> bool:
    """Whether each rewrite of a run was followed by this task's test command."""
    commands = (call.command for step in run.steps for call in step.tool_calls if call.command)
    ending = f"\n{task.test_command}"
    return not isinstance(actions, Rewrite) or all(c.endswith(ending) for c in commands)


def starts_alike(model: LocalModel, run: Trajectory) -> bool:
    """Whether a run's first prompt, and the start of its first reply, come out again."""
    assert run.tokens
    first = run.tokens.steps[0]
    opening = takewhile(lambda message: message.role != "assistant", run.messages)
    chat = [{"role": m.role, "content": m.content} for m in opening]
    prompt = model.encode(model.render(chat, "tool_calls" in run.metadata["generation"]))
    if prompt != list(first.added) and "strftime_now" not in str(model.tokenizer.chat_template):
        return False
    wanted = list(first.generated[:TOKENS_WRITTEN_AGAIN])
    rng = model._draws(run.id)
    written = model.sampler.sample(
        RunCache(run.id), list(first.added), rng, lambda ids: len(ids) == len(wanted)
    )
    return written == wanted


def _without_transport(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {
        name: _without_transport(value) if isinstance(value, Mapping) else value
        for name, value in settings.items()
        if not _TRANSPORT.search(str(name))
    }
    return {str(name): value for name, value in kept.items() if value != {}}


def _digest(*parts: object) -> str:
    return key_of(*parts)[:16]
