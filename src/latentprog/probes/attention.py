"""The probe that gives one score a step, from the tokens that it learns to attend to."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Self, cast

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import softplus

from latentprog._arguments import as_int
from latentprog._files import StoredFormat
from latentprog._progress import delayed_bar
from latentprog.metrics.inputs import Values, widest_float
from latentprog.probes.attending import Layout, Runs, attend, over_window, row_shares
from latentprog.probes.classifier import Classifier
from latentprog.probes.fits import AttentionFit, Candidates, Fit, l2_path
from latentprog.probes.labels import Signs, distinct, has_both_classes
from latentprog.probes.moments import CONSTANT_VARIANCE
from latentprog.probes.precision import full_precision
from latentprog.probes.probe import Probe
from latentprog.probes.rows import Rows, refuse_non_finite

# Until then every row counts alike. So validation can always fall back on the step's mean.
UNIFORM_EPOCHS = 2
TURNING_EPOCH = 4
# A penalty would hold the query at 0 unless the mean itself tells something. Decay does not.
QUERY_DECAY = 1.0
# About how far one update moves a row's logit, and the intercept.
RATE, INTERCEPT_RATE = 0.1, 0.03
BATCHES_AN_EPOCH, FEWEST_STEPS, MOST_STEPS = 24, 16, 512
STEPS_A_PIECE = 8


@dataclass(eq=False, repr=False)
class AttentionProbe(Classifier):
    """One score a step, from the few tokens that carry a signal which a mean would drown.

    A step's logit is `intercept_` + Σ aᵢ · (`coef_` · xᵢ), where a is the softmax of `query_` · xᵢ
    over the rows of the last `window` steps. Nothing older counts, so the probe holds on runs of
    any length. All targets share each pass over the rows, and a part of their query.

    The fit is by Adam, on standardised features. Each target minimises its mean log-loss, over the
    variance of its label, + `l2`/2 · ‖coef‖², and the query has a fixed weight decay.

    Args:
        window: How many steps a score reads, up to its own. Labels change, so the default is 1.
        l2: The penalty.
        epochs: The passes over the rows. Validation chooses among epochs 2, 4, 8, … and the last.
        seed: Decides the order of the runs. The other arguments are those of `LinearProbe`.

    Attributes:
        coef_: [target, d], in the units of `x`.
        query_: [target, d], likewise.
        intercept_: [target].
        n_iter_: [target], the epoch that was chosen.
        validation_auc_: [target], NaN without validation steps of both classes.
        score_std_: [target], the standard deviation of `coef_` · x on training rows.
    """

    _format = StoredFormat("latentprog.probe.attention", 1)
    _LEARNT: ClassVar = Probe._LEARNT | {"query": "query_", "window": "_window"}
    _unit: ClassVar = "step"
    query_: ClassVar[Float[np.ndarray, "target d"]]

    window: int = 1
    _: KW_ONLY
    l2: float = 0.1
    epochs: int = 16
    seed: int = 0

    def fit(
        self,
        x: Values | Rows,
        y: Values,
        *,
        validation: tuple[Values | Rows, Values] | None = None,
        progress: bool = True,
    ) -> Self:
        """Fit one probe for each column of `y`.

        Args:
            x: `Rows.from_store(...)`, or an array: [step, token, d] for steps that stand alone, or
                [run, step, token, d].
            y: [step] or [step, target], of 0, 1 and NaN, for the steps that have rows, in order.
            validation: Held-out `(x, y)`, which chooses each target's epoch.
            progress: Count the epochs if the fit takes long.
        """
        return self._fit_classes(x, y, None, validation, progress)

    def attention(self, x: Values | Rows) -> Float[np.ndarray, "row *target"]:
        """Each row's share of the attention on its step, with the rows of `x` end to end."""
        shares = row_shares(self._known_rows(x), cast(AttentionFit, self._fit()).query)
        return shares[0] if self._single_target else shares.T

    def _penalties(self) -> Float[np.ndarray, " path"]:
        as_int("window", self.window, 1)
        as_int("epochs", self.epochs, 1)
        if len(path := l2_path(self.l2)) > 1:
            raise ValueError(f"An attention probe takes one l2, not {self.l2}.")
        return path

    def _count(self, rows: Rows) -> int:
        return Runs.of(rows).n_steps

    def _from_array(self, x: np.ndarray | Tensor, memory_gb: float | None) -> Rows:
        if x.ndim not in (3, 4) or 0 in x.shape:
            raise ValueError(
                f"x must be [step, token, d] or [run, step, token, d], not {tuple(x.shape)}."
            )
        # Steps that stand alone are read a few at a time, as a run with a window between them.
        size, gap = (x.shape[1], 1) if x.ndim == 4 else (STEPS_A_PIECE, self.window)
        flat, steps = x.reshape(-1, x.shape[-1]), gap * np.arange(size).repeat(x.shape[-2])
        return Rows.from_array(flat, device=self.device, memory_gb=memory_gb, steps=steps)

    def _candidates(
        self,
        rows: Rows,
        labels: Signs,
        weights: Float[np.ndarray, " step"] | None,
        l2: Float[np.ndarray, " target"] | None = None,
        progress: bool = False,
    ) -> Candidates:
        fittable, fits = np.flatnonzero(has_both_classes(labels)), list[Fit]()
        if not fittable.size:
            return Candidates([AttentionFit.unfitted(len(labels), rows.width)])
        first, copy_of = distinct(labels[fittable])
        with full_precision(), torch.inference_mode(False), torch.enable_grad():
            training = _Training(Runs.of(rows), labels[fittable[first]], self)
            for epoch in delayed_bar("Fitting", "epochs", progress, range(1, self.epochs + 1)):
                training.run_epoch(epoch)
                if epoch == TURNING_EPOCH:
                    training.turn()
                if epoch == self.epochs or (l2 is None and epoch > 1 and epoch.bit_count() == 1):
                    fits.insert(0, AttentionFit.unfitted(len(labels), rows.width))
                    fits[0][fittable] = training.fit(epoch)[copy_of]
        return Candidates(fits, training.score_std)


class _Training:
    """Adam on batches of whole runs. A fit is a running mean of its steps, which evens them out."""

    def __init__(self, runs: Runs, signs: Signs, probe: AttentionProbe) -> None:
        self._runs, self._probe, rows = runs, probe, runs.rows
        self._generator = np.random.default_rng(probe.seed)
        self._mean, self._scale = _standardisation(rows)
        self._signs = torch.tensor(signs.T, device=rows.device)
        known = np.count_nonzero(signs, axis=1)
        share = np.count_nonzero(signs > 0, axis=1) / known
        # A rare label pulls as hard against the penalty as a common one.
        self._weights = torch.tensor(runs.n_steps / (known * share * (1 - share))).to(self._scale)
        self._coef, self._own_query, self._shared_query = (
            self._scale.new_zeros(count, rows.width).requires_grad_()
            for count in (len(signs), len(signs), 1)
        )
        self._intercept = torch.tensor(share).logit().to(self._scale).requires_grad_()
        self._optimizer = torch.optim.Adam(
            [
                {"params": [self._coef], "weight_decay": probe.l2},
                {
                    "params": [self._own_query, self._shared_query],
                    "weight_decay": QUERY_DECAY,
                    "decoupled_weight_decay": True,
                },
                {"params": [self._intercept], "lr": INTERCEPT_RATE},
            ],
            lr=RATE / rows.width**0.5,
            betas=(0.9, 0.99),
            fused=rows.device.type in ("cpu", "cuda"),
        )
        self._averages, self._updates = [each.detach().clone() for each in self._parameters()], 0

    def run_epoch(self, epoch: int) -> None:
        is_uniform = epoch <= min(UNIFORM_EPOCHS, self._probe.epochs // 2)
        for batch in self._batches():
            x, layout, places = self._runs.read(batch)
            query, coef = (each * self._scale for each in self._parameters()[:2])
            products = x @ (coef if is_uniform else torch.cat([query, coef])).T
            values = products[:, -len(coef) :] - coef @ self._mean
            keys = torch.zeros_like(values) if is_uniform else products[:, : len(coef)]
            losses = self._losses(keys, values, layout, places)
            self._optimizer.zero_grad()
            (losses.mean(dim=0) @ self._weights).backward()
            self._optimizer.step()
            self._updates += 1
            for average, latest in zip(self._averages, self._parameters(), strict=True):
                average.lerp_(latest.detach(), 4 / (self._updates + 3))

    @torch.no_grad()
    def turn(self) -> None:
        """Negate or swap each target's query and coefficients, where that lowers its loss.

        While they are small, all four ways score alike. So a fit may set out to avoid the very
        tokens that it should attend to, and no small step leads back.
        """

        def ways(first: Tensor, second: Tensor) -> list[tuple[Tensor, Tensor]]:
            return [(first, second), (-first, -second), (second, first), (-second, -first)]

        query, coef, _ = self._averages
        losses = coef.new_zeros(4, len(coef))
        for batch in self._batches():
            x, layout, places = self._runs.read(batch)
            keys, values = ((x - self._mean) @ (torch.cat([query, coef]) * self._scale).T).chunk(
                2, 1
            )
            losses += torch.stack(
                [self._losses(*way, layout, places).sum(0) for way in ways(keys, values)]
            )
        turned = (best := losses.argmin(dim=0)).nonzero()[:, 0]
        chosen = torch.stack([torch.stack(way) for way in ways(query, coef)])[
            best[turned], :, turned
        ]
        query[turned], coef[turned] = chosen.unbind(dim=1)
        self._own_query[turned], self._coef[turned] = (
            query[turned] - self._shared_query,
            coef[turned],
        )

    def fit(self, epoch: int) -> AttentionFit:
        """The probes so far, in the rows' own units."""
        parts = (*self._averages, self._scale, self._mean, self._runs.rows.origin)
        query, coef, at_mean, scale, mean, origin = (part.cpu().double().numpy() for part in parts)
        fit = AttentionFit.unfitted(*coef.shape)
        fit.query, fit.coef = query * scale, coef * scale
        fit.intercept = at_mean - fit.coef @ (mean + origin)
        fit.l2[:], fit.n_iter[:], fit.window[:] = self._probe.l2, epoch, self._probe.window
        return fit

    def score_std(self, coef: Float[np.ndarray, "target d"]) -> Float[np.ndarray, " target"]:
        """On a sample of the runs."""
        x = self._runs.read(next(self._batches(most_steps=np.inf)))[0]
        return np.asarray((x @ torch.from_numpy(coef).to(x).T).std(dim=0).cpu())

    def _losses(
        self,
        keys: Float[Tensor, "row target"],
        values: Float[Tensor, "row target"],
        layout: Layout,
        places: Int[np.ndarray, " step"],
    ) -> Float[Tensor, "step target"]:
        means = over_window(attend(keys, values, layout), layout, self._probe.window)
        signs = self._signs[places].float()
        return softplus(-signs * (means + self._intercept)) * signs.abs()

    def _parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._own_query + self._shared_query, self._coef, self._intercept

    def _batches(self, most_steps: float | None = None) -> Iterator[list[int]]:
        usual = np.clip(self._runs.n_steps / BATCHES_AN_EPOCH, FEWEST_STEPS, MOST_STEPS)
        order = self._generator.permutation(len(self._runs.lengths)).tolist()
        return self._runs.batches(order, most_steps or usual)


def _standardisation(rows: Rows) -> tuple[Float[Tensor, " d"], Float[Tensor, " d"]]:
    """The mean row, relative to the origin, and each feature's inverse spread or else 0."""
    sums = torch.zeros(2, rows.width, dtype=widest_float(rows.device), device=rows.device)
    for _, block in rows.blocks():
        sums += torch.stack([block.sum(dim=0), block.square().sum(dim=0)])
    refuse_non_finite(sums)
    mean, square = sums / rows.count
    variance = square - mean.square()
    return mean.float(), torch.where(
        variance > CONSTANT_VARIANCE * square, variance.rsqrt(), 0
    ).float()
