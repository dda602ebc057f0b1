"""What an equivalence study found: its tables, headline, probes and figures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from latentprog._bundles import Arrays, pack_fields, unpack_fields
from latentprog._files import PathLike, StoredFormat
from latentprog._results import Result, Summary, interval_text
from latentprog.equivalence.corpus.languages import language_name
from latentprog.equivalence.design import HOLD_OUTS, StudyInfo
from latentprog.equivalence.embeddings import Labels
from latentprog.equivalence.summary import METRIC_NAMES, sections, summarize, verdicts
from latentprog.equivalence.tables import ESTIMATE, GAIN, MAIN_METHOD, describe
from latentprog.probes import ContrastiveProbe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from latentprog.plots.equivalence_map import MapMethod


@dataclass(frozen=True)
class Headline:
    """A score on the test tasks, and its gain over the best baseline, with 95% intervals.

    `layer` and `readout` were chosen on the validation tasks. With no baseline, the gain is NaN.
    """

    metric: str
    layer: int
    readout: str
    value: float
    low: float
    high: float
    baseline: str | None = None
    baseline_value: float = np.nan
    gain: float = np.nan
    gain_low: float = np.nan
    gain_high: float = np.nan

    def __repr__(self) -> str:
        text = f"{self.metric} {interval_text(self.value, self.low, self.high, '.3f')}"
        text += f", layer={self.layer}, readout={self.readout!r}"
        if self.baseline:
            gain = interval_text(self.gain, self.gain_low, self.gain_high, "+.3f")
            text += f", gain {gain} over {self.baseline!r} at {self.baseline_value:.3f}"
        return f"Headline({text})"


@dataclass(frozen=True, repr=False, eq=False)
class EquivalenceResult(Result):
    """The outcome of `EquivalenceStudy.run`. Print it for a summary.

    Attributes:
        info: The model, the settings and the split of tasks.
    """

    _file_name = "equivalence.safetensors"
    _format = StoredFormat("latentprog.equivalence", 1)
    # What figures and reports need to know of the tables.
    _metric_names: ClassVar = METRIC_NAMES
    _main_methods: ClassVar = MAIN_METHOD
    _hold_outs: ClassVar = HOLD_OUTS

    info: StudyInfo
    _scores: pd.DataFrame
    _comparisons: pd.DataFrame
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def to_frame(self) -> pd.DataFrame:
        """Every score: a row for each metric, hold-out, features, method, layer, readout, split."""
        return self._scores.copy()

    def comparisons(self) -> pd.DataFrame:
        """Each main result on the test tasks, then its baselines with its gain over each."""
        return self._comparisons.copy()

    def headline(
        self, metric: str = "recall", hold_out: str = "task+language", language: str | None = None
    ) -> Headline:
        """One metric's main result, against the best of its baselines.

        Args:
            metric: "recall", "two_way", "top1", "clsa", "rsa" or "cka".
            hold_out: "task+language" or "language", for the first two metrics.
            language: The held-out language, if the study held out each.
        """
        rows = self.select(self._comparisons, metric, hold_out, language)
        if rows.empty:
            raise ValueError(
                f"{metric} is undefined here: the validation or test tasks have too few programs "
                "to compare. Add tasks, or try another seed."
            )
        main = rows.iloc[0]
        fields: dict[str, Any] = {name: float(main[name]) for name in ESTIMATE}
        if len(rows) > 1:
            best = rows.iloc[1]
            fields |= {"baseline": describe(best), "baseline_value": float(best["value"])}
            fields |= {name: float(best[name]) for name in GAIN}
        return Headline(metric, int(main["layer"]), main["readout"], **fields)

    def probe(
        self, hold_out: str = "task+language", language: str | None = None
    ) -> ContrastiveProbe:
        """The fitted probe of the layer and readout that `headline("recall", hold_out)` names."""
        probe = ContrastiveProbe(**self.info.probe)
        probe.mean_ = self.probe_array("mean", hold_out, language)
        probe.components_ = self.probe_array("components", hold_out, language)
        return probe

    def summary(self) -> str:
        """The main results and all baselines, as text."""
        return summarize(self.info, self._comparisons, self._scores)

    def plot(
        self,
        *others: "EquivalenceResult",
        hold_out: str = "task+language",
        language: str | None = None,
    ) -> "Figure":
        """Each metric by relative depth beside its baselines, with other results overlaid."""
        from latentprog.plots.equivalence_curves import plot_curves

        return plot_curves([self, *others], hold_out, language)

    def plot_readouts(
        self, *, hold_out: str = "task+language", language: str | None = None
    ) -> "Figure":
        """Each metric by relative depth, with a curve for each readout."""
        from latentprog.plots.equivalence_curves import plot_readouts

        return plot_readouts(self, hold_out, language)

    def plot_map(
        self,
        method: "MapMethod" = "tsne",
        *,
        hold_out: str = "task+language",
        language: str | None = None,
    ) -> "Figure":
        """Ten test tasks in two dimensions, raw and through the probe: "tsne", "pca" or "umap"."""
        from latentprog.plots.equivalence_map import plot_map

        return plot_map(self, Labels(self.info.map_programs), method, hold_out, language)

    def report(self, path: PathLike, *others: "EquivalenceResult") -> Path:
        """Write one self-contained HTML page. The curves of `others` are overlaid."""
        from latentprog.plots.equivalence_report import write_report

        return write_report(self, others, list(sections(self._comparisons)), path)

    def probe_array(self, name: str, hold_out: str, language: str | None) -> np.ndarray:
        """A copy of one of the arrays that are kept for a chosen probe."""
        self.headline("recall", hold_out, language)  # which checks the arguments
        return self.arrays[f"probes/{self.held_out(language)}/{hold_out}/{name}"].copy()

    def held_out(self, language: str | None) -> str:
        """The held-out language of that name, which may be left out if there is only one."""
        names = self.info.held_out_languages
        found = [
            n for n in names if language is None or language_name(n) == language_name(language)
        ]
        if not names:
            raise ValueError("This study trained no probes: its held_out_language was None.")
        if len(found) != 1:
            raise ValueError(f"Pass language= as one of {', '.join(names)}; got {language!r}.")
        return found[0]

    def select(
        self, table: pd.DataFrame, metric: str, hold_out: str, language: str | None
    ) -> pd.DataFrame:
        """The rows of either table that answer one question."""
        if metric not in MAIN_METHOD:
            raise ValueError(f"metric must be one of {', '.join(MAIN_METHOD)}; got {metric!r}.")
        if hold_out not in HOLD_OUTS:
            raise ValueError(f"hold_out must be 'task+language' or 'language'; got {hold_out!r}.")
        rows = table[table["metric"] == metric]
        if MAIN_METHOD[metric] != "probe":
            return rows
        wanted = rows["held_out_language"] == self.held_out(language)
        return rows[wanted & (rows["hold_out"] == hold_out)]

    def _summary(self) -> Summary:
        return verdicts(self.info, self._comparisons, self._scores)

    def _packed(self) -> tuple[dict[str, Any], Arrays]:
        header, arrays = pack_fields(self, leave_out=["arrays"])
        return header, arrays | self.arrays

    @classmethod
    def _unpacked(cls, header: Mapping[str, Any], arrays: Arrays) -> Self:
        probes = {name: array for name, array in arrays.items() if name.startswith("probes/")}
        return cls(**unpack_fields(cls, header, arrays), arrays=probes)

    def __repr__(self) -> str:
        held_out = ", ".join(self.info.held_out_languages)
        size = f"{self.info.programs:,} programs"
        return f"EquivalenceResult({self.info.model!r}, {size}, held out: {held_out})"
