"""Reading the two horizons off a result's table."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from latentprog.horizon.table import PROBE


@dataclass(frozen=True)
class Horizon:
    """How many steps ahead the AUC's interval stays above 0.5. None means undefined.

    Attributes:
        pooled: The paper's horizon. Labels that persist and tasks that are easy lengthen it.
        matched: The horizon between rollouts of the same task at the same step. Those differ in
            how much they have written, so where position scores above 0.5, it must be beaten too.
        layer: The layer of the current-state and pooled probes.
        matched_layer: The layer of the matched probes.
        pooled_is_lower_bound: It reached `k_max`, or the next k is underpowered.
        matched_is_lower_bound: Likewise.
        reason: Why a horizon is undefined.
    """

    pooled: int | None
    matched: int | None
    layer: int
    matched_layer: int | None
    pooled_is_lower_bound: bool
    matched_is_lower_bound: bool
    reason: str | None

    @classmethod
    def from_table(cls, table: pd.DataFrame, name: str) -> Self:
        def rows(analysis: str, predictor: str = PROBE) -> pd.DataFrame:
            wanted = table[["property", "analysis", "predictor"]] == [name, analysis, predictor]
            return table[wanted.all(axis=1)].set_index("k")

        pooled_rows, matched_rows = rows("pooled"), rows("matched")
        position = rows("matched", "position")
        is_only_position = (position["auc"] > 0.5) & ~(position["lead_low"] > 0)
        pooled, pooled_is_bound, pooled_reason = _read(pooled_rows, False)
        matched, matched_is_bound, matched_reason = _read(matched_rows, is_only_position)
        return cls(
            pooled=pooled,
            matched=matched,
            layer=int(pooled_rows["layer"].iloc[0]),
            matched_layer=int(matched_rows["layer"].iloc[0]) if len(matched_rows) else None,
            pooled_is_lower_bound=pooled_is_bound,
            matched_is_lower_bound=matched_is_bound,
            reason=pooled_reason or matched_reason,
        )


def _read(
    rows: pd.DataFrame, is_confounded: "pd.Series[bool] | bool"
) -> tuple[int | None, bool, str | None]:
    """The horizon, whether it is a lower bound, and why it is undefined. `rows` go by k."""
    ahead = rows.iloc[1:]
    if rows.empty:
        return None, False, "the sweep ran with matched=False"
    if len(ahead) and np.isnan(ahead["auc"].iloc[0]):
        return None, False, ahead["reason"].iloc[0]
    counts = (rows["auc_low"] > 0.5) & np.logical_not(is_confounded)
    horizon = int(counts.iloc[1:].cummin().sum())
    return horizon, horizon == len(ahead) or bool(ahead["underpowered"].iloc[horizon]), None
