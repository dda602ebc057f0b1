"""The settings of a sweep, which its result keeps."""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, get_args

from latentprog.probes.solver import Solver, check_solver
from latentprog.trajectories import Timing


@dataclass(frozen=True)
class Settings:
    """Everything that decides a sweep's numbers, besides its data and split. See `HorizonSweep`.

    Attributes:
        probe: Describes the probe, or is None for the default.
        own_baselines: The description of each of the user's baselines, by name.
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

    def __post_init__(self) -> None:
        check_solver(self.solver)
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

    def check_layer(self, layer: int | None) -> None:
        """Refuse a layer that the sweep did not probe."""
        if layer is not None and layer not in self.layers:
            raise ValueError(f"The sweep has layers {self.layers}, but not {layer!r}.")
