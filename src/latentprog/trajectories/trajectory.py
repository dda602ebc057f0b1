"""One run of an agent on a task."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from latentprog._arguments import as_tuple, check_type
from latentprog.trajectories.messages import Message, Step, steps_of
from latentprog.trajectories.properties import (
    BUILT_IN,
    PASSING_SHARE,
    PROPERTIES,
    TOUCHES_ORACLE,
    Property,
    Timing,
    propagate,
)
from latentprog.trajectories.tokens import RecordedTokens
from latentprog.trajectories.versions import E0_STEP, ProgramVersion


@dataclass(frozen=True, slots=True)
class Contents:
    """The bulky part of a run, which a large data set leaves on disk."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...]
    tokens: RecordedTokens | None
    versions: tuple[ProgramVersion, ...]
    submission: str | None = None


class Trajectory:
    """One run of an agent on a task. Methods that change it return a new run.

    Args:
        id: Unique within a data set.
        task_id: Rollouts of one task share it; splits never separate them.
        messages: The conversation. Each assistant message is a step.
        tools: The JSON schemas of the tools that the model was offered.
        tokens: The token ids that the run kept.
        versions: e0, then the version after each step that changed the work tree.
        submission: The diff that the agent handed in.
        labels: Users' own properties: 0, 1 or NaN for each step, or one value for the run.
        quantities: Real-valued targets: a number or NaN for each step, or one for the run.
        n_steps: Needed only for a run without messages.
        exit_status: How the run ended, in its agent's words.
        model: The model that drove the agent.
        metadata: Anything else, as small JSON values.

    Attributes:
        source: The agent's file that the run was loaded from, if any. It is not saved.
        quantities: The names, among `properties`, whose values are real numbers.
    """

    def __init__(
        self,
        id: str,
        *,
        task_id: str | None = None,
        messages: Sequence[Message] = (),
        tools: Sequence[dict[str, Any]] = (),
        tokens: RecordedTokens | None = None,
        versions: Sequence[ProgramVersion] = (),
        submission: str | None = None,
        labels: Mapping[str, ArrayLike | None] | None = None,
        quantities: Mapping[str, ArrayLike | None] | None = None,
        n_steps: int | None = None,
        exit_status: str | None = None,
        model: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(id, str) or not id:
            raise ValueError(f"A run's id must be a non-empty string, not {id!r}.")
        self.id = id
        self.task_id = _task_id(task_id)
        self.exit_status = exit_status
        self.model = model
        self.metadata = dict(metadata or {})
        self.source: Path | None = None
        messages = as_tuple("messages", messages, Message, "a list of Message(role, content)")
        turns = [message.role for message in messages].count("assistant")
        self.n_steps = turns if n_steps is None else n_steps
        if messages and turns != self.n_steps:
            raise ValueError(f"Run {id!r} has {turns} assistant turns, but {n_steps=}.")
        if tokens and len(tokens.steps) != self.n_steps:
            raise ValueError(
                f"Run {id!r} has {self.n_steps} steps, but token ids for {len(tokens.steps)}."
            )
        made_at = [version.step for version in versions]
        if any(a >= b for a, b in pairwise([E0_STEP - 1, *made_at, self.n_steps])):
            raise ValueError(
                f"Run {id!r} has versions at steps {made_at}. They must rise strictly, from "
                f"{E0_STEP} (e0) to at most {self.n_steps - 1}."
            )
        self.edit_steps = tuple(step for step in made_at if step != E0_STEP)
        self.step_labels = {
            name: self._checked_labels(name, values) for name, values in (labels or {}).items()
        } | {
            name: self._checked_values(name, values) for name, values in (quantities or {}).items()
        }
        self.quantities = tuple(quantities or ())
        self._states = propagate(versions, self.n_steps)
        # How to add each property that came from a function again. It is not saved.
        self._recipes: dict[str, Callable[[Any], Any]] = {}
        self._contents: Contents | Callable[[], Contents] = Contents(
            messages, tuple(tools), tokens, tuple(versions), submission
        )

    @classmethod
    def from_labels(
        cls, id: str, *, task_id: str | None = None, labels: Mapping[str, ArrayLike]
    ) -> Self:
        """A run without text, for activations and labels made elsewhere.

        `labels` gives each property's value at each step: 0, 1, or NaN or None for unknown.
        """
        check_type("labels", labels, Mapping, 'a mapping such as {"solved": [0, 0, 1]}')
        n_steps = max((np.size(values) for values in labels.values()), default=0)
        return cls(id, task_id=task_id, labels=labels, n_steps=int(n_steps))

    @property
    def contents(self) -> Contents:
        """The messages, tools, token ids and diffs, read again if they were left on disk."""
        return self._contents if isinstance(self._contents, Contents) else self._contents()

    @property
    def messages(self) -> tuple[Message, ...]:
        """The conversation. Each assistant message is a step."""
        return self.contents.messages

    @property
    def tools(self) -> tuple[dict[str, Any], ...]:
        """The JSON schemas of the tools that the model was offered."""
        return self.contents.tools

    @property
    def tokens(self) -> RecordedTokens | None:
        """The token ids that the run kept, if any."""
        return self.contents.tokens

    @property
    def versions(self) -> tuple[ProgramVersion, ...]:
        """e0, then the version after each step that changed the work tree."""
        return self.contents.versions

    @property
    def submission(self) -> str | None:
        """The diff that the agent handed in. None if the run has none, or an empty one."""
        return self.contents.submission

    @property
    def n_edits(self) -> int | None:
        """How many steps changed the work tree, or None if the run holds no versions."""
        return len(self.edit_steps) if self._states else None

    @property
    def steps(self) -> tuple[Step, ...]:
        """One entry for each assistant turn. They are empty in a run without text."""
        return steps_of(self.messages) or tuple(map(Step, range(self.n_steps)))

    @property
    def prompt(self) -> str:
        """The task prompt: what the user said before the first step."""
        opening = takewhile(lambda message: message.role != "assistant", self.messages)
        return "\n".join(message.content for message in opening if message.role == "user")

    @property
    def properties(self) -> tuple[str, ...]:
        """The names that this run has labels for, other than the two that are opt-in.

        Those are "touches_oracle" and "passing_share", which `labels` and a sweep know by name.
        """
        known = {
            name: states
            for name, states in self._states.items()
            if name not in (TOUCHES_ORACLE, PASSING_SHARE)
            and (name not in PROPERTIES or not np.isnan(states).all())
        }
        return tuple(known | self.step_labels)

    def labels(self, name: str, timing: Timing = "next_step") -> Float[np.ndarray, " step"]:
        """A property's value at each step: 1.0 or 0.0, a quantity's number, or NaN if unknown.

        Under "next_step", a step has the labels of the program that was on disk while its tokens
        were written. Under "same_step", it has those of the program that it left. Labels that
        were given by step are returned as given.
        """
        if timing not in get_args(Timing):
            raise ValueError(f"timing must be one of {get_args(Timing)}, not {timing!r}.")
        if name in self.step_labels:
            return self.step_labels[name].copy()
        if name in self._states:
            states = self._states[name]
            return (states[:-1] if timing == "next_step" else states[1:]).copy()
        if name in BUILT_IN:
            return np.full(self.n_steps, np.nan)
        raise KeyError(f"Run {self.id!r} has no property {name!r}. It has: {self.properties}.")

    def initial_label(self, name: str) -> float:
        """A property's value at e0, or at step 0 if it was given by step."""
        return float(next(iter(self.labels(name)), np.nan))

    def with_labels(self, name: str, values: ArrayLike | None) -> Self:
        """Add a property from one value a step, or one value for the whole run."""
        return self._with_values(name, self._checked_labels(name, values), is_quantity=False)

    def with_quantity(self, name: str, values: ArrayLike | None) -> Self:
        """Add a real-valued target from one number a step, or one number for the whole run."""
        return self._with_values(name, self._checked_values(name, values), is_quantity=True)

    def with_property(self, name: str, function: Property) -> Self:
        """Add a property from `function(version, e0)`, which returns True, False or None."""
        versions = self.versions
        if not versions:
            return self.with_labels(name, None)
        e0 = versions[0] if versions[0].step == E0_STEP else ProgramVersion(E0_STEP)
        values = [self._checked_labels(name, function(version, e0), 1)[0] for version in versions]
        add = partial(_add_property, name, [None if np.isnan(v) else bool(v) for v in values])
        run = self.replace(versions=add(self.contents).versions, **self._given(without=name))
        run._recipes = self._recipes | {name: lambda run: run.with_property(name, function)}
        return self._as_stored(run, add)

    def with_task_id(self, task_id: str | None) -> Self:
        """The same run on another task."""
        run = copy.copy(self)
        run.task_id = _task_id(task_id)
        return run

    def replace(self, **changes: Any) -> Self:
        """A copy with some of the constructor's arguments changed."""
        contents = self.contents
        bulky = {part.name: getattr(contents, part.name) for part in dataclasses.fields(contents)}
        arguments: dict[str, Any] = bulky | {
            "id": self.id,
            "task_id": self.task_id,
            **self._given(),
            "n_steps": None if changes.get("messages") else self.n_steps,
            "exit_status": self.exit_status,
            "model": self.model,
            "metadata": self.metadata,
        }
        run = type(self)(**{**arguments, **changes})
        run.source, run._recipes = self.source, self._recipes
        changed = {name: getattr(run, name) for name in bulky if name in changes}
        if "messages" in changed:
            return run
        return self._as_stored(run, partial(dataclasses.replace, **changed))

    def offloaded(self, read: Callable[[], Contents]) -> Self:
        """A copy that holds only ids and labels, and calls `read` for its contents."""
        run = copy.copy(self)
        run._contents = read
        return run

    def _given(self, without: str | None = None) -> dict[str, dict[str, np.ndarray]]:
        """The values that were given by step, as the constructor takes them."""
        labels = {name: values for name, values in self.step_labels.items() if name != without}
        quantities = {name: labels.pop(name) for name in self.quantities if name != without}
        return {"labels": labels, "quantities": quantities}

    def _with_values(
        self, name: str, values: Float[np.ndarray, " step"], is_quantity: bool
    ) -> Self:
        run = copy.copy(self)
        run.step_labels = self.step_labels | {name: values}
        run.quantities = (*(n for n in self.quantities if n != name), *[name] * is_quantity)
        run._recipes = {other: recipe for other, recipe in self._recipes.items() if other != name}
        return run

    def _relabelled(self, versions: Sequence[ProgramVersion]) -> Self:
        """This run with new results, and with no property of the user's left over from the old."""
        old, run = self.versions, self.replace(versions=versions)
        results = [{v.step: (v.well_formed, v.tests) for v in each} for each in (old, versions)]
        changed = {step for step, was in results[0].items() if was != results[1].get(step)}
        stale = {step for step in changed if results[0][step] != (None, None)}
        stale = set(results[0]) if E0_STEP in stale else stale
        own = [name for v in old for name in v.properties if name != TOUCHES_ORACLE]
        for name in dict.fromkeys([*self._recipes, *own]) if changed else ():
            with suppress(Exception):  # A user's function must not cost them the new labels.
                recipe = self._recipes[name]
                # It may have changed its meaning, as a lambda in a loop does.
                again, before = (each.labels(name, "same_step") for each in (recipe(self), self))
                if np.array_equal(again, before, equal_nan=True):
                    run = recipe(run)
                    run._recipes = self._recipes
                    continue
            if stale:
                warnings.warn(
                    f"The property {name!r} is now unknown where the results that it may have come "
                    "from have changed. Add it again.",
                    stacklevel=5,
                )
                values = [None if v.step in stale else v.properties.get(name) for v in versions]
                if name in run.step_labels:
                    unknown = np.full(run.n_steps, np.nan)
                    run = run._with_values(name, unknown, name in run.quantities)
                else:
                    run = run.replace(versions=_add_property(name, values, run.contents).versions)
        return run

    def _in_memory(self) -> Self:
        """A copy whose contents are read now, and not again at each use."""
        run = copy.copy(self)
        run._contents = self.contents
        return run

    def _as_stored(self, run: Self, change: Callable[[Contents], Contents]) -> Self:
        """Leave a changed copy of this run on disk, if this run is there."""
        read = self._contents
        return run if isinstance(read, Contents) else run.offloaded(lambda: change(read()))

    def __getstate__(self) -> dict[str, Any]:
        # Another process cannot count on this one's files.
        return self.__dict__ | {"_contents": self.contents, "_recipes": {}}

    def __copy__(self) -> Self:
        run = object.__new__(type(self))
        run.__dict__.update(self.__dict__)
        return run

    def _checked_labels(
        self, name: str, values: ArrayLike | None, length: int | None = None
    ) -> Float[np.ndarray, " step"]:
        wanted = "0, 1, or NaN for unknown"
        labels = self._checked_values(name, values, length, wanted)
        if (invalid := labels[(labels != 0) & (labels != 1) & ~np.isnan(labels)]).size:
            raise ValueError(
                f"Property {name!r} of run {self.id!r} must be {wanted}, not {invalid[0]}. "
                "For real numbers, use `with_quantity`."
            )
        return labels

    def _checked_values(
        self,
        name: str,
        given: ArrayLike | None,
        length: int | None = None,
        wanted: str = "finite numbers, or NaN for unknown",
    ) -> Float[np.ndarray, " step"]:
        length = self.n_steps if length is None else length
        where = f"Property {name!r} of run {self.id!r}"
        try:
            values = np.array(given, dtype=float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{where} must be {wanted}: {error}") from error
        if values.ndim == 0:
            values = np.full(length, values)
        if values.shape != (length,):
            raise ValueError(f"{where} has shape {values.shape}, but the run has {length} steps.")
        if np.isinf(values).any():
            raise ValueError(f"{where} must be {wanted}, not inf.")
        return values

    def __repr__(self) -> str:
        edits = "unknown" if self.n_edits is None else self.n_edits
        return (
            f"Trajectory({self.id!r}, task_id={self.task_id!r}, steps={self.n_steps}, "
            f"edits={edits}, exit_status={self.exit_status!r})"
        )


def _task_id(value: object) -> str | None:
    """An empty cell of a table, whether "" or NaN, is no task."""
    return None if value is None or value != value else str(value).strip() or None


def _add_property(name: str, values: list[bool | None], contents: Contents) -> Contents:
    versions = tuple(
        dataclasses.replace(version, properties=version.properties | {name: value})
        for version, value in zip(contents.versions, values, strict=True)
    )
    return dataclasses.replace(contents, versions=versions)
