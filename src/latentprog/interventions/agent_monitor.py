"""Monitoring an agent: each step's probabilities go into its run, and may end it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from latentprog._files import PathLike
from latentprog._sites import Site
from latentprog.agents.local_model import LocalModel
from latentprog.interventions.directions import stream_of
from latentprog.interventions.scoring import Probes, ProbeStack, Products
from latentprog.recording.kinds import token_kinds
from latentprog.recording.models import Hidden
from latentprog.recording.tokenizing import Codec
from latentprog.trajectories import Trajectory, TrajectoryDataset

if TYPE_CHECKING:
    from latentprog.agents import StepCallback
    from latentprog.labeling import Task

LOG_KEY = "probabilities"
STOPPED = "StoppedByMonitor"

Log = Mapping[str, Sequence[float | None]]
"""For each probe, its probability at each step so far. None for a reply without a token to read."""


class AgentMonitor:
    """Runs a `LocalModel` as an agent, and logs its probes in `run.metadata["probabilities"]`.

    A step's probability is formed as in the probe's sweep: from the tokens of its `kinds`, by their
    mean probability, by its `rows`, or by attention. A reply's last token has no state, and is
    left out. See `Monitor`.

    Args:
        model: The agent's model.
        probes: Probes of that model, or a dict that names them.
        layer: The layer of probes that do not know theirs.
        site: Likewise their site, which is otherwise the residual stream.
        stop: Gets a run's log after each step, and returns True to end the run, whose exit status
            is then "StoppedByMonitor". `early_stopping(...).rule(...)` gives one.
    """

    def __init__(
        self,
        model: LocalModel,
        probes: Probes,
        *,
        layer: int | None = None,
        site: Site | None = None,
        stop: Callable[[Log], bool] | None = None,
    ) -> None:
        if not isinstance(model, LocalModel):
            raise TypeError(f"Only a LocalModel can be monitored, not a {type(model).__name__}.")
        self._model, self._stream, self._stop = model, stream_of(model), stop
        self._probes = ProbeStack(self._stream, probes, layer, site)
        self.names = self._probes.names

    def generate_runs(
        self,
        tasks: Iterable["Task"],
        out: PathLike,
        *,
        on_step: "StepCallback | None" = None,
        **options: Any,
    ) -> TrajectoryDataset:
        """`latentprog.agents.generate_runs`, monitored. `on_step` sees the step already logged."""
        from latentprog.agents import generate_runs

        if options.get("cluster"):
            raise TypeError("A monitor's hooks live in this process. Use shard=, not cluster=.")
        replies: dict[str, list[Tensor]] = defaultdict(list)
        earlier_steps: dict[str, list[Products]] = defaultdict(list)
        model, codec = self._model, Codec(self._model.tokenizer)

        def select(hidden: Hidden) -> Hidden | None:
            return hidden if any(model.written) else None

        def keep(scores: Products) -> None:
            for run_id, written, own in zip(model.writing, model.written, scores, strict=True):
                if written:
                    replies[run_id].append(own)

        def log_step(run: Trajectory) -> str | None:
            log = run.metadata.setdefault(LOG_KEY, {name: [] for name in self.names})
            reply = torch.cat(replies.pop(run.id, [torch.empty(0)]))
            assert run.tokens
            message = next(m for m in reversed(run.messages) if m.role == "assistant")
            kinds = token_kinds(message, codec.decode(np.array(run.tokens.steps[-1].generated)))
            found = self._probes.of_step(reply[None], kinds[: len(reply)], earlier_steps[run.id])
            for name, probability in zip(self.names, found, strict=True):
                log[name].append(probability)
            status = on_step(run) if on_step else None
            return status or (STOPPED if self._stop and self._stop(log) else None)

        with self._probes.reading(select, keep):
            runs = generate_runs(model, tasks, out, on_step=log_step, **options)
        for run in runs:
            if run.n_steps and set(run.metadata.get(LOG_KEY, ())) != set(self.names):
                raise ValueError(
                    f"{out} already held run {run.id!r}, made without these probes. "
                    "Use another folder."
                )
        return runs

    def __repr__(self) -> str:
        return f"AgentMonitor({self._stream.name!r}, probes={self.names}, stop={self._stop})"
