"""What a horizon sweep found."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import multimode
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from latentprog._arguments import check_type
from latentprog._bundles import Arrays, pack_fields, pop_prefixed, unpack_fields, with_prefix
from latentprog._files import PathLike, StoredFormat
from latentprog._results import Result, Summary
from latentprog.horizon.baselines import DESCRIPTIONS
from latentprog.horizon.comparison import Comparison, compare
from latentprog.horizon.fold import FoldProbes, FoldTrainer, Study
from latentprog.horizon.horizons import Ending, Horizon, read_ending, read_horizon
from latentprog.horizon.observer import MEMBERS
from latentprog.horizon.outcome import ByStep
from latentprog.horizon.readings import ExampleRun
from latentprog.horizon.settings import Settings
from latentprog.horizon.source import Source
from latentprog.horizon.splits import Fold
from latentprog.horizon.summary import summarize
from latentprog.horizon.table import COLUMNS
from latentprog.horizon.targets import Analysis, Target, list_targets
from latentprog.horizon.transfer import Transfer, transfer
from latentprog.probes import AttentionProbe, LinearProbe, MeanDifferenceProbe, RidgeProbe
from latentprog.probes.fits import AttentionFit, Fit, fit_from
from latentprog.probes.learners import EstimatorFit
from latentprog.probes.rows import ReadFrom
from latentprog.recording import ActivationStore
from latentprog.trajectories import Trajectory

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class HorizonResult(Result):
    """The probes and statistics of a `HorizonSweep`. Print it for a summary.

    Attributes:
        settings: The sweep's.
        source: The model, and how much data there was.
        split: The tasks of each fold.
        scores: See `to_frame`.
        reliability: For each probability bin of the chosen probes, the mean `predicted`
            probability and the `observed` share of positives.
        step_scores: The current-state probes' mean `probability` at each validation and test
            step, beside its `label` and the run's `outcome`: the label after its last step. For a
            quantity, `probability` holds the predicted value.
        examples: A few test runs, read row by row.
        observer_weights: For each fold, property and k, the `weight` of each standardised `column`
            in the observer's combination, with the probe and without.
    """

    _file_name = "horizon.safetensors"
    _format = StoredFormat("latentprog.horizon.result", 2)

    settings: Settings
    source: Source
    split: tuple[Fold, ...]
    scores: pd.DataFrame
    reliability: pd.DataFrame
    step_scores: pd.DataFrame
    examples: list[ExampleRun]
    fold_probes: list[FoldProbes]
    observer_weights: pd.DataFrame = field(default_factory=pd.DataFrame)
    _task_scores: pd.DataFrame = field(default_factory=pd.DataFrame)
    _outcome_steps: pd.DataFrame = field(default_factory=pd.DataFrame)
    # The current-state probes' logits, in the order of each property's test steps in `step_scores`.
    _test_logits: Float[np.ndarray, "property row"] | None = None
    # A scikit-learn probe is never kept. It is fitted again from here when it is asked for.
    _study: Study | None = None

    @property
    def baselines(self) -> dict[str, str]:
        """A sentence on each baseline that was fitted, by name."""
        fitted = set(self.scores["predictor"][self.scores["analysis"].isin(["pooled", "matched"])])
        described = DESCRIPTIONS | self.settings.own_baselines
        return {name: text for name, text in described.items() if name in fitted}

    @property
    def observer(self) -> dict[str, str]:
        """A sentence on each member of the observer, by name. It is empty if there was none."""
        has_observer = (self.scores["analysis"] == "controlled").any()
        return MEMBERS | self.settings.own_baselines if has_observer else {}

    def horizon(self, name: str) -> Horizon:
        """A property's controlled, matched and pooled horizons, and what ends the first."""
        self._check_property(name)
        own = self.scores[self.scores["property"] == name]
        return read_horizon(own, self.settings, self.source, name)

    def by_step(self, name: str) -> ByStep:
        """How early a run's outcome, such as `resolved`, can be read within a task."""
        self._check_property(name)
        if not self.observer:
            raise ValueError(f"There are no scores by step: {self.horizon(name).explained_by}.")
        if name not in self.source.outcomes:
            raise ValueError(
                f"by_step needs an outcome: a label that differs between runs, and is constant "
                f"over each. For {name!r}, see result.horizon({name!r})."
            )
        steps = self._outcome_steps
        if name not in set(steps.get("property", ())):
            raise ValueError(f"There is no probe for {name!r}: its training rows had one class.")
        table = steps[steps["property"] == name].drop(columns="property").reset_index(drop=True)
        return ByStep(name, self.source.cautions(), table)

    def compare(self, other: "HorizonResult") -> Comparison:
        """This result less another, paired over the test tasks that they share.

        The two may differ in their model, rows, probe, runs and split.
        """
        check_type("other", other, HorizonResult, "the HorizonResult of another sweep")
        return compare(self, other)

    def to_frame(self) -> pd.DataFrame:
        """One row for each property, analysis, k and predictor.

        The predictor is "probe" (at the layer that validation chose), "probe by layer", or a
        rival, whose row also has the probe's `lead` over it. `reason` explains each NaN.
        """
        return self.scores.copy()

    def probe(
        self,
        name: str,
        k: int = 0,
        *,
        matched: bool = False,
        layer: int | None = None,
        fold: int | None = None,
    ) -> LinearProbe | Any:
        """The probe for a property k steps ahead. At k=0 it was trained on all rows.

        A quantity has a `RidgeProbe`. From k=1, its matched one predicts the change from now.

        If the sweep's `probe` was a scikit-learn classifier, this fits it again from the store and
        returns it. A loaded result cannot, since a saved one keeps only such a probe's scores.

        Args:
            name: The property.
            k: The horizon.
            matched: Give the probe that was trained on the risk set.
            layer: The default is the one that validation chose.
            fold: The default is `probe_fold(name)`.
        """
        layer, fit = self._fit(name, k, matched, layer, fold)
        if np.isnan(fit.intercept[0]):
            raise ValueError(f"There is no probe for {name!r} at {k=}: it had only one class.")
        if isinstance(fit, EstimatorFit):
            return fit.estimators[0]
        source, rows = self.source, self.settings.rows
        fitted_on = ReadFrom(
            rows=None if rows == "tokens" else rows, kinds=self.settings.kinds or None
        )
        settings: dict[str, Any] = {
            "model": source.model,
            "model_fingerprint": source.model_fingerprint,
        }
        settings |= {"layer": layer, "site": source.site, "property": name, "k": k}
        if isinstance(fit, AttentionFit):
            return AttentionProbe.from_fit(fit, fitted_on, window=int(fit.window[0]), **settings)
        if name in source.quantities:
            return RidgeProbe.from_fit(fit, fitted_on, **settings)
        if np.isnan(fit.l2[0]):
            return MeanDifferenceProbe.from_fit(fit, fitted_on, **settings)
        return LinearProbe.from_fit(fit, fitted_on, solver=self.settings.solver, **settings)

    def probe_fold(self, name: str, matched: bool = False) -> int:
        """The first fold that chose the layer that `horizon` reports.

        `result.split[fold].test` are the tasks that its probes never saw.
        """
        self._check_property(name)
        chosen = self._chosen_layers(name, matched)
        return chosen.index(min(multimode(chosen)))

    def transfer(
        self,
        store: ActivationStore,
        runs: Iterable[Trajectory],
        *,
        own: "HorizonResult | None" = None,
        layer: int | None = None,
        progress: bool = True,
        **sweep_options: Any,
    ) -> Transfer:
        """Test the current-state probes, unchanged, on another data set, beside that set's own.

        Args:
            store: The other data set's rows.
            runs: The other data set.
            own: A sweep of those runs, for its split and probes. By default, one is run.
            layer: For both probes. By default, each is at the layer that its validation chose.
            progress: Whether to show progress bars.
            **sweep_options: For the `HorizonSweep` that is run in place of `own`.
        """
        from latentprog.horizon.sweep import HorizonSweep  # whose results these are

        return transfer(self, store, runs, own, layer, progress, HorizonSweep, sweep_options)

    def plot(self) -> "Figure":
        """An overview of each property: AUC by layer, pooled by k, and matched by k."""
        from latentprog.plots import horizon_overview

        return horizon_overview(self)

    def report(self, path: PathLike) -> Path:
        """Write one self-contained HTML file: the summary, figures, settings and a run viewer."""
        from latentprog.plots.horizon_report import write_report

        return write_report(self, path)

    def _summary(self) -> Summary:
        layers = {
            name: self._layer_text(name, name in self.source.outcomes and self.settings.matched)
            for name in self.settings.properties
        }
        return summarize(self.scores, self.settings, self.source, len(self.split), layers)

    def _packed(self) -> tuple[dict[str, Any], Arrays]:
        header, arrays = pack_fields(self, leave_out=["fold_probes", "_study"])
        header["at_risk"] = [probes.at_risk for probes in self.fold_probes]
        for fold, probes in enumerate(self.fold_probes):
            arrays[f"fold {fold}/layers"] = probes.layers
            for layer, fit in probes.fits.items():
                arrays |= with_prefix(f"fold {fold}/layer {layer}", vars(fit))
        return header, arrays

    @classmethod
    def _unpacked(cls, header: Mapping[str, Any], arrays: Arrays) -> Self:
        fields, probes = unpack_fields(cls, header, arrays), []
        for fold, at_risk in enumerate(header["at_risk"]):
            fits = {
                layer: fit_from(pop_prefixed(f"fold {fold}/layer {layer}", arrays))
                for layer in fields["settings"].layers
            }
            probes.append(FoldProbes(fits, arrays[f"fold {fold}/layers"], at_risk))
        result = cls(**fields, fold_probes=probes)
        return result if "task_scores" in header else result._from_version_1()

    def _from_version_1(self) -> Self:
        """There, a row's piece of text began at its token, so only the next row has read it."""
        for step in (step for run in self.examples for step in run.steps):
            if any(len(rows) == len(step.pieces) for rows in step.probabilities.values()):
                step.pieces.insert(0, "")
        source = replace(self.source, width=self.fold_probes[0].chosen().coef.shape[1])
        return replace(self, source=source, scores=self.scores.reindex(columns=COLUMNS))

    def _fit(
        self, name: str, k: int, matched: bool, layer: int | None, fold: int | None
    ) -> tuple[int, Fit]:
        """The layer and the fit that `probe` gives."""
        self._check_property(name)
        settings = self.settings
        if k not in range(settings.k_max + 1):
            raise ValueError(f"k must be from 0 to k_max={settings.k_max}, not {k!r}.")
        settings.check_layer(layer)
        analysis: Analysis = "matched" if matched else "pooled" if k else "current"
        target = self._place(Target(name, analysis, k))
        fold = self.probe_fold(name, matched) if fold is None else range(len(self.split))[fold]
        probes, targets = self.fold_probes[fold], np.array([target])
        layer = int(probes.layers[target]) if layer is None else layer
        if self._study:
            trainer = FoldTrainer(self._study, fold)
            return layer, next(trainer.probes_at(layer, probes.fits[layer], targets))[1]
        if not probes.fits[layer].coef.size:
            raise ValueError(
                f"A saved result keeps the scores and the description of {settings.probe}, but not "
                "the fitted estimator, which would need a pickle. Run the sweep again to get it."
            )
        return layer, probes.fits[layer][targets]

    def _unfitted_probe(self) -> Any:
        """What to pass as `probe=` for another sweep like this one."""
        if self._study:
            return self._study.learner.probe
        if isinstance(fit := self.fold_probes[0].chosen(), AttentionFit):
            return AttentionProbe(int(fit.window.max()), l2=np.fmax.reduce(fit.l2))
        return MeanDifferenceProbe() if "MeanDifference" in (self.settings.probe or "") else None

    def _ending(self, name: str) -> Ending:
        own = self.scores[self.scores["property"] == name]
        return read_ending(own, self.settings, self.source, name)

    def _layer_text(self, name: str, matched: bool = False) -> str:
        """The layer that validation chose, which folds may disagree on."""
        chosen = self._chosen_layers(name, matched)
        return f"{chosen[self.probe_fold(name, matched)]}" + " (mostly)" * (len(set(chosen)) > 1)

    def _check_property(self, name: str) -> None:
        if name not in self.settings.properties:
            raise KeyError(f"The sweep has no property {name!r}: {self.settings.properties}.")

    def _chosen_layers(self, name: str, matched: bool) -> list[int]:
        """The layer that each fold chose."""
        target = self._place(Target(name, "matched" if matched else "current", 0))
        return [int(probes.layers[target]) for probes in self.fold_probes]

    def _place(self, target: Target) -> int:
        settings = self.settings
        if target.is_matched() and not settings.matched:
            raise ValueError("The sweep ran with matched=False, so it has no matched probes.")
        return list_targets(settings.properties, settings.k_max, settings.matched).index(target)
