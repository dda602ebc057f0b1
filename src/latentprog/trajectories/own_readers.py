"""A user's own readers, whatever their form."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from latentprog.trajectories.trajectory import Trajectory


class Reader(Protocol):
    """A module or object that reads one format, as each built-in reader does.

    Its `NAME`, if it has one, becomes the runs' `metadata["format"]`.
    """

    def matches(self, value: Any, /) -> bool:
        """Whether a parsed JSON value is a run in this format."""

    def to_trajectory(self, value: Any, /, *, id: str) -> Trajectory:
        """The run. `id` is the one that its place in the folder gives it."""


class OwnReader:
    """One entry of `load(readers=...)`: a `Reader`, or a function that may return None.

    Attributes:
        reads_files: It is a function whose first parameter is `path`, so it parses files itself.
    """

    def __init__(self, reader: Reader | Callable[..., Any]) -> None:
        given: Any = reader
        if isinstance(given, type) and hasattr(given, "to_trajectory"):
            given = given()
        self._read = getattr(given, "to_trajectory", given)
        if not callable(self._read):
            raise TypeError(
                "Each of `readers` must be a function of a parsed JSON value, or have "
                f"`matches(value)` and `to_trajectory(value, id=)`, but one is {given!r:.60}."
            )
        self._matches = getattr(given, "matches", None)
        self.name = getattr(given, "NAME", None) or getattr(given, "__name__", type(given).__name__)
        parameters = inspect.signature(self._read).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._takes_id = "id" in parameters or takes_any
        self.reads_files = next(iter(parameters), None) == "path"

    def claims(self, value: Any) -> bool:
        """Whether it takes a value. This tells a file of rows from a file that is one run."""
        try:
            if self._matches:
                return bool(self._matches(value))
            return self._call(copy.deepcopy(value), "trial") is not None
        except Exception as error:
            # A function of a row may stumble on a list, and the reverse. Any other error is a
            # fault, which reading the value then reports.
            return isinstance(value, list) and not isinstance(error, AttributeError | TypeError)

    def read(self, value: Any | Path, id: str) -> list[Trajectory | dict[str, Any]] | None:
        """The runs or rows that it makes of a value, or None if the value is not its own."""
        try:
            if self._matches and not self._matches(value):
                return None
            made = self._call(value, id)
            if made is None:
                return None
            is_many = isinstance(made, Iterable) and not isinstance(made, Mapping | str)
            results = list(made) if is_many else [made]
        except Exception as error:
            raise ValueError(
                f"the reader {self.name} raised {error!r}. If this is not its format, it must "
                f"{'not match it' if self._matches else 'return None'}"
            ) from error
        for result in results:
            if not isinstance(result, Trajectory | dict):
                raise ValueError(
                    f"the reader {self.name} returned {result!r:.60}, not a Trajectory or a row"
                )
        return results or None

    def _call(self, value: Any, id: str) -> Any:
        return self._read(value, id=id) if self._takes_id else self._read(value)
