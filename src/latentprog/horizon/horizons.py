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
        matched: The horizon between rollouts of the same task at the same step.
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
        rows = table[(table["property"] == name) & (table["predictor"] == PROBE)]
        pooled_rows, matched_rows = (rows[rows["analysis"] == a] for a in ("pooled", "matched"))
        pooled, pooled_is_bound, pooled_reason = _read(pooled_rows)
        matched, matched_is_bound, matched_reason = _read(matched_rows)
        return cls(
            pooled=pooled,
            matched=matched,
            layer=int(pooled_rows["layer"].iloc[0]),
            matched_layer=int(matched_rows["layer"].iloc[0]) if len(matched_rows) else None,
            pooled_is_lower_bound=pooled_is_bound,
            matched_is_lower_bound=matched_is_bound,
            reason=pooled_reason or matched_reason,
        )


def _read(rows: pd.DataFrame) -> tuple[int | None, bool, str | None]:
    """The horizon, whether it is a lower bound, and why it is undefined. `rows` go by k."""
    ahead = rows.iloc[1:]
    if rows.empty:
        return None, False, "the sweep ran with matched=False"
    if len(ahead) and np.isnan(ahead["auc"].iloc[0]):
        return None, False, ahead["reason"].iloc[0]
    horizon = int((ahead["auc_low"] > 0.5).cummin().sum())
    return horizon, horizon == len(ahead) or bool(ahead["underpowered"].iloc[horizon]), None
