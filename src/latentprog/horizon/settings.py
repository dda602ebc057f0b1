"""The settings of a sweep, which its result keeps."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, get_args

from latentprog.horizon.row_choice import RowChoice
from latentprog.probes.solver import Solver, check_solver
from latentprog.recording.kinds import kind_numbers
from latentprog.trajectories import Timing


@dataclass(frozen=True)
class Settings:
    """Everything that decides a sweep's numbers, besides its data and split. See `HorizonSweep`.

    Attributes:
        probe: Describes the probe, or is None for the default.
        own_baselines: The description of each of the user's baselines, by name.
        attends: Whether the probe is an `AttentionProbe`, which scores steps and not rows.
    """

    k_max: int
    properties: tuple[str, ...]
    layers: tuple[int, ...]
    timing: Timing
    l2: tuple[float, ...]
    solver: Solver
    max_iter: int
    matched: bool
    baselines: bool
    at_risk: dict[str, int]
    resamples: int
    seed: int
    # A later field needs a default that does what earlier releases did. Their results then open,
    # and their checkpoints resume, because a field at its default is left out of the digest.
    probe: str | None = None
    own_baselines: dict[str, str] = field(default_factory=dict)
    match_on: tuple[str, ...] = ()
    rows: RowChoice = "tokens"
    kinds: tuple[str, ...] = ()
    attends: bool = False

    def __post_init__(self) -> None:
        check_solver(self.solver)
        kind_numbers(self.kinds, "kinds")
        if self.rows not in get_args(RowChoice):
            raise ValueError(f"rows must be one of {get_args(RowChoice)}, not {self.rows!r}.")
        if self.attends and self.rows != "tokens":
            raise ValueError(
                f"An attention probe reads a step's tokens, and these rows are {self.rows!r}. "
                'Leave out rows=, and use a store that was recorded without pool="step".'
            )
        if self.timing not in get_args(Timing):
            raise ValueError(f"timing must be one of {get_args(Timing)}, not {self.timing!r}.")
        if not set(self.at_risk.values()) <= {0, 1}:
            raise ValueError(f"at_risk must give 0 or 1 for a property, not {self.at_risk}.")

    def _without_defaults(self) -> dict[str, Any]:
        """The fields by name, less those that are at their default."""
        defaults = {
            each.name: each.default if each.default_factory is MISSING else each.default_factory()
            for each in fields(self)
        }
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    def _matched_on(self) -> str:
        """All that two matched steps share, in words."""
        keys = ["writer" if key == "model" else key for key in self.match_on]
        return f"{', '.join(['task', *keys])} and step"

    def _rows_text(self) -> str:
        """The rows in words, or "" if they are all the tokens."""
        named = {"tokens": "tokens", "step_mean": "step means", "step_last": "steps' last rows"}
        kinds = f" of {' and '.join(self.kinds)}" * bool(self.kinds)
        return named[self.rows] + kinds if kinds or self.rows != "tokens" else ""

    def check_layer(self, layer: int | None) -> None:
        """Refuse a layer that the sweep did not probe."""
        if layer is not None and layer not in self.layers:
            raise ValueError(f"The sweep has layers {self.layers}, but not {layer!r}.")
