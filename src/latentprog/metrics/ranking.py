"""AUC, over all pairs or within strata, and the counts of wins that its resamples follow from.

A quantity's concordance is counted as a few AUCs: see `_halves`.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import coo_array, csr_array, eye_array, kron

from latentprog.metrics.cases import Cases, ratio, score_targets
from latentprog.metrics.inputs import Values

MAX_TABLE_VALUES = 2**22
MAX_BLOCK_SUMS = 2**19
TASKS_PER_LEVEL_OF_A_BLOCK = 24
# Up to here, a pass over the rows for each task is quicker than sorting them into blocks.
FEW_TASKS = 128
# Scores this close, as a share of their size, differ by rounding alone.
SINGLE_ROUNDING, DOUBLE_ROUNDING = 1e-6, 1e-12
# A chain of close scores that spans more than this many roundings is a crowd, and not a tie.
LONGEST_TIE = 8


def auc(
    y: Values, scores: Values, sample_weight: Values | None = None, *, strata: Values | None = None
) -> np.ndarray:
    """The chance that a positive outscores a negative, with ties counting half.

    Scores that differ only by rounding are ties: by about 1e-6 of their size in float32, or 1e-12
    in float64.

    Args:
        y: [row] or [row, target], of 0 and 1. NaN leaves a row out.
        scores: The same shape.
        sample_weight: [row].
        strata: [row] or [row, key], labels of any type. Only pairs of rows with the same label
            count. With each row's task and step, this is the matched AUC.

    Returns:
        A number, or [target]. It is NaN where there is no pair of a positive and a negative.
    """
    return score_targets(auc_of, y, scores, sample_weight, strata=strata)


def concordance(
    y: Values, scores: Values, sample_weight: Values | None = None, *, strata: Values | None = None
) -> np.ndarray:
    """The chance that, of two rows with different `y`, the higher has the higher score.

    `y` holds any real numbers, and the rest is as for `auc`, which this equals on 0 and 1.
    """
    return score_targets(auc_of, y, scores, sample_weight, strata=strata, is_binary=False)


def auc_of(cases: Cases) -> float:
    wins, pairs = wins_by_stratum(cases)
    return float(ratio(wins.sum(), pairs.sum()))


def resampled_auc(cases: Cases, draws: Float[np.ndarray, "resample task"]) -> np.ndarray:
    """The AUC with each task counted as often as drawn: wᵀUw / (w·positives)(w·negatives)."""
    n_tasks = draws.shape[1]
    if cases.strata is not None:
        wins, pairs = matched_wins(cases, n_tasks)
        return ratio(draws @ wins, draws @ pairs)
    if cases.labels.dtype != bool:
        return _resampled_concordance(cases, draws)
    positives = np.bincount(cases.tasks, cases.weights * cases.labels, n_tasks)
    negatives = np.bincount(cases.tasks, cases.weights * ~cases.labels, n_tasks)
    wins = np.vecdot(draws @ _wins_between_tasks(cases, _ranks(cases.scores), n_tasks), draws)
    return ratio(wins, (draws @ positives) * (draws @ negatives))


def matched_wins(
    cases: Cases, n_tasks: int
) -> tuple[Float[np.ndarray, " task"], Float[np.ndarray, " task"]]:
    """Each task's wins and pairs, among pairs within a stratum."""
    wins, pairs = wins_by_stratum(cases)
    task_of_stratum = np.zeros(len(wins), np.int64)
    task_of_stratum[cases.strata] = cases.tasks
    if (task_of_stratum[cases.strata] != cases.tasks).any():
        raise ValueError(
            "A stratum has rows of several tasks, so its pairs cannot be resampled by task. Make "
            "the task a part of each stratum, as in strata=list(zip(tasks, steps))."
        )
    return np.bincount(task_of_stratum, wins, n_tasks), np.bincount(task_of_stratum, pairs, n_tasks)


def wins_by_stratum(
    cases: Cases,
) -> tuple[Float[np.ndarray, " stratum"], Float[np.ndarray, " stratum"]]:
    """Each stratum's wins and pairs."""
    ranks = _ranks(cases.scores, cases.strata)
    if cases.labels.dtype == bool:
        return _wins(cases, ranks)
    strata = np.zeros_like(ranks) if cases.strata is None else cases.strata
    totals = np.zeros((2, strata.max(initial=-1) + 1))
    for half, own_ranks, order in _halves(cases, ranks, strata):
        for total, by_group in zip(totals, _wins(half, own_ranks), strict=True):
            stratum = np.zeros(len(by_group), np.int64)
            stratum[half.strata] = strata[order]
            total += np.bincount(stratum, by_group, len(total))
    return totals[0], totals[1]


def _halves(
    cases: Cases, ranks: Int[np.ndarray, " row"], strata: Int[np.ndarray, " row"]
) -> Iterator[tuple[Cases, Int[np.ndarray, " row"], Int[np.ndarray, " row"]]]:
    """Binary cases that together hold each pair of different labels once, with ranks and order.

    The labels are numbered from the lowest. Two rows meet at the highest bit in which their
    numbers differ: there they share a stratum, and the higher is the positive.
    """
    levels, order = np.unique(cases.labels, return_inverse=True)[1], np.argsort(ranks)
    for bit in reversed(range(int(levels.max(initial=0)).bit_length())):
        is_upper = (levels[order] >> bit & 1).astype(bool)
        is_new = np.diff(levels[order] >> bit + 1) != 0
        groups, own_ranks = (
            np.append(0, np.cumsum(is_new | (np.diff(key[order]) != 0))) for key in (strata, ranks)
        )
        half = Cases(is_upper, own_ranks, cases.weights[order], cases.tasks[order], groups)
        yield half, own_ranks, order
        order = np.concatenate([order[~is_upper], order[is_upper]])  # which keeps each group sorted


def _resampled_concordance(cases: Cases, draws: Float[np.ndarray, "resample task"]) -> np.ndarray:
    n_tasks, ranks = draws.shape[1], _ranks(cases.scores)
    lead = np.zeros((n_tasks, n_tasks))  # the wins, less half of the pairs
    for half, own_ranks, _ in _halves(cases, ranks, np.zeros_like(ranks)):
        # Both count the pairs from different strata alike, and the second ties all the others.
        assert half.strata is not None
        lead += _wins_between_tasks(half, own_ranks, n_tasks)
        lead -= _wins_between_tasks(half, half.strata, n_tasks)
    levels = np.unique(cases.labels, return_inverse=True)[1]
    table = csr_array((cases.weights, (levels, cases.tasks)), (len(levels), n_tasks))
    totals = np.bincount(cases.tasks, cases.weights, n_tasks)
    pairs = (np.outer(totals, totals) - (table.T @ table).toarray()) / 2
    pairs[pairs < DOUBLE_ROUNDING * np.outer(totals, totals)] = 0
    return ratio(np.vecdot(draws @ (lead + pairs / 2), draws), np.vecdot(draws @ pairs, draws))


def _wins(
    cases: Cases, ranks: Int[np.ndarray, " row"]
) -> tuple[Float[np.ndarray, " stratum"], Float[np.ndarray, " stratum"]]:
    positives = np.bincount(ranks, cases.weights * cases.labels)
    negatives = np.bincount(ranks, cases.weights * ~cases.labels)
    stratum = np.zeros(len(positives), np.int64)
    stratum[ranks] = 0 if cases.strata is None else cases.strata
    in_stratum = np.bincount(stratum, negatives)
    in_earlier_strata = np.cumsum(in_stratum) - in_stratum
    beaten = np.cumsum(negatives) - negatives / 2 - in_earlier_strata[stratum]
    return np.bincount(stratum, positives * beaten), np.bincount(stratum, positives) * in_stratum


def _ranks(
    scores: Float[np.ndarray, " row"], strata: Int[np.ndarray, " row"] | None = None
) -> Int[np.ndarray, " row"]:
    """Ranks from 0 without gaps, by stratum and then by score. Ties share one."""
    n_rows = len(scores)
    ranks = np.zeros(n_rows, np.int64)
    if not n_rows:
        return ranks
    order = np.argsort(scores)
    lowest, low, high, highest = scores[order[[0, n_rows // 4, 3 * n_rows // 4, -1]]]
    # A logit near 0 is a difference of larger terms, and carries their rounding.
    least_size = np.nan_to_num(max(-low, high), posinf=0) if lowest < 0 < highest else 0
    starts_stratum = np.zeros(n_rows - 1, bool)
    if strata is not None:
        order = order[np.sort(strata[order] * n_rows + np.arange(n_rows)) % n_rows]
        starts_stratum = np.diff(strata[order]) != 0
    ranks[order[1:]] = np.cumsum(_rises(scores[order], least_size, starts_stratum))
    return ranks


def _rises(
    ordered: Float[np.ndarray, " row"], least_size: float, is_break: Bool[np.ndarray, " gap"]
) -> Bool[np.ndarray, " gap"]:
    """Whether each score lies above the one before it by more than rounding, or follows a break."""
    rounding = DOUBLE_ROUNDING if ordered.dtype.itemsize > 4 else SINGLE_ROUNDING
    with np.errstate(invalid="ignore", over="ignore"):  # infinite scores
        gaps = np.diff(ordered)
        allowed = rounding * np.maximum(np.abs(ordered[1:]), least_size)
        rises: np.ndarray = (gaps > 0) | is_break
        close = np.flatnonzero((gaps < allowed) & rises & ~is_break)
    if close.size:
        # A chain goes on through equal scores, and ends at any other gap.
        rises[close] = False
        chain = np.unique(np.cumsum(rises)[close], return_inverse=True)[1]
        spans = np.bincount(chain, gaps[close] / allowed[close])
        rises[close] = spans[chain] > LONGEST_TIE
    return rises


def _wins_between_tasks(
    cases: Cases, ranks: Int[np.ndarray, " row"], n_tasks: int
) -> Float[np.ndarray, "task task"]:
    """U: how often a positive of one task outscores a negative of another."""
    positive, negative = np.flatnonzero(cases.labels), np.flatnonzero(~cases.labels)
    if not (positive.size and negative.size):
        return np.zeros((n_tasks, n_tasks))
    # Negatives with no positive between or beside them lose to the same rows, and share a level.
    has_positive = np.bincount(ranks[positive], minlength=ranks.max() + 1) > 0
    has_negative = np.bincount(ranks[negative], minlength=ranks.max() + 1) > 0
    opens_level = has_negative & (has_positive | np.append(True, has_positive[:-1]))
    level = np.cumsum(opens_level)
    shape = (int(level[-1]) + 2, n_tasks)

    # A positive beats half of the levels below it, and half of those below or tied with it.
    reach = np.concatenate([(level - opens_level)[ranks[positive]], level[ranks[positive]]])
    halves, tasks = np.tile(cases.weights[positive] / 2, 2), np.tile(cases.tasks[positive], 2)
    places = level[ranks[negative]], cases.tasks[negative]
    upper = coo_array((halves, (reach + 1, tasks)), shape)
    lower = coo_array((cases.weights[negative], places), shape)
    if n_tasks > FEW_TASKS:
        return _pairs_in_blocks(upper.tocsr(), lower.tocsr())
    return _pairs_in_order(upper, lower)


def _pairs_in_order(upper: coo_array, lower: coo_array) -> Float[np.ndarray, "task task"]:
    """The sum of upper[i, a] · lower[j, b] over the levels i > j, for each two tasks a and b."""
    n_levels, n_tasks = upper.shape
    sums, chunk = np.zeros((n_tasks, n_tasks)), max(MAX_TABLE_VALUES // n_levels, 1)
    for start in range(0, n_tasks, chunk):
        width = min(chunk, n_tasks - start)
        inside = (lower.col >= start) & (lower.col < start + width)
        cells = (lower.row[inside] + 1) * width + lower.col[inside] - start
        table = np.bincount(cells, lower.data[inside], n_levels * width).reshape(n_levels, width)
        sums[:, start : start + width] = upper.T @ np.cumsum(table, axis=0, out=table)
    return sums


def _pairs_in_blocks(upper: csr_array, lower: csr_array) -> Float[np.ndarray, "task task"]:
    """`_pairs_in_order`, for many tasks.

    Pairs in different blocks of levels are one dense product, which costs tasks² a block. So more
    tasks get longer blocks, whose inner pairs are few enough for a sparse product.
    """
    n_levels, n_tasks = upper.shape
    size = n_tasks // TASKS_PER_LEVEL_OF_A_BLOCK
    chunk = size * max(MAX_BLOCK_SUMS // n_tasks, 1)
    sums, below = np.zeros((n_tasks, n_tasks)), np.zeros(n_tasks)
    for start in range(0, n_levels, chunk):
        high, low = (side[start : start + chunk] for side in (upper, lower))
        totals = _block_sums(low, size)
        sums += _block_sums(high, size).T @ (below + totals.cumsum(0) - totals)
        below += totals.sum(0)
        earlier = kron(eye_array(len(totals)), csr_array(np.tri(size, k=-1)), "csr")
        sums += (high.T @ (earlier[: low.shape[0], : low.shape[0]] @ low)).toarray()
    return sums


def _block_sums(table: csr_array, size: int) -> Float[np.ndarray, "block task"]:
    bounds = np.append(table.indptr[:-1:size], table.nnz)
    merged = csr_array((table.data, table.indices, bounds), (len(bounds) - 1, table.shape[1]))
    return np.asarray(merged.toarray())
