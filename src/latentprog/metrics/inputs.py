"""Users' arrays and tensors, converted and checked."""

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

Values = ArrayLike | Tensor


def as_numpy(values: Values) -> np.ndarray:
    """Floating-point values on the CPU, copied only if they have to be."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    array = np.asarray(values)
    return array if array.dtype.kind == "f" else array.astype(float)


def check_binary(y: np.ndarray) -> None:
    invalid = y[(y != 0) & (y != 1) & ~np.isnan(y)]
    if invalid.size:
        raise ValueError(f"y must hold 0, 1, or NaN for unknown, but it holds {invalid[0]}.")


def checked_weights(sample_weight: Values, n_rows: int) -> Float[np.ndarray, " row"]:
    weights = as_numpy(sample_weight).astype(float)
    if weights.shape != (n_rows,) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"sample_weight must be {n_rows} finite numbers, none negative.")
    return weights


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that has none, such as Apple's."""
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


def as_float64(values: Values) -> Tensor:
    """A float64 tensor without gradient, on the device of `values` if that can hold one."""
    if isinstance(values, Tensor):
        has_none = widest_float(values.device) != torch.float64
        return (values.cpu() if has_none else values).detach().double()
    return torch.from_numpy(np.array(values, dtype=np.float64))


def finite_rows(x: Values, name: str) -> Float[Tensor, "row d"]:
    """`x` as a float64 matrix, or an error that says what is wrong with it."""
    rows = as_float64(x)
    if rows.ndim != 2 or not rows.numel():
        raise ValueError(f"{name} must be a [row, d] matrix; got shape {tuple(rows.shape)}.")
    if not rows.sum().isfinite():
        raise ValueError(f"{name} holds NaN or infinity. Drop the rows of missing programs.")
    return rows


def label_codes(labels: Values, rows: int, name: str) -> Int[Tensor, " row"]:
    """Number labels from 0. A row's label may be a tuple, such as (task, algorithm)."""
    values = np.asarray(on_host(labels))
    if values.ndim not in (1, 2) or len(values) != rows:
        raise ValueError(f"{name} needs one label for each of {rows} rows; got {values.shape}.")
    codes = np.zeros(rows, np.int64)
    for column in np.atleast_2d(values.T):
        keys = np.array([str(key) for key in column]) if column.dtype == object else column
        own = np.unique(keys, return_inverse=True)[1]
        codes = np.unique(codes * rows + own, return_inverse=True)[1]
    return torch.from_numpy(codes)


def check_groups_nest(groups: Int[Tensor, " row"], tasks: Int[Tensor, " row"]) -> None:
    if len(torch.stack([groups, tasks], 1).unique(dim=0)) != len(groups.unique()):
        raise ValueError(
            "A group has rows in several tasks. Give each algorithm of each task its own label, "
            "such as (task, algorithm)."
        )


def on_host(values: Values) -> ArrayLike:
    return values.cpu().numpy() if isinstance(values, Tensor) else values
