"""Small real results to draw, and ways to read a figure back."""

import dataclasses
import io
import tempfile
from functools import cache

import numpy as np
from matplotlib.text import Text

import latentprog as lp
from latentprog.horizon.readings import ExampleRun, ExampleStep
from tests.horizon.planted import planted_study

# Invalid mathtext, after the underscore that hides a label from matplotlib's legends.
AWKWARD = r"_$\frac$ <b>"


@cache
def swept(k_max=12, properties=("solved", "always", AWKWARD), **options):
    """A result in which "always" has one class, and the far matched cells have few tasks."""
    with tempfile.TemporaryDirectory() as folder:
        store, runs = planted_study(f"{folder}/store", 2, tasks=30, rollouts=4, rows=1)
        coins = np.random.default_rng(0)
        runs = [
            run.with_labels("always", 1).with_labels(AWKWARD, coins.random(run.n_steps) < 0.3)
            for run in runs
        ]
        sweep = lp.HorizonSweep(
            k_max, properties=properties, folds=2, l2=0.01, resamples=50, **options
        )
        return sweep.run(store, runs, progress=False)


def with_transcripts(result, *transcripts, rows=3):
    """The result with one example run for each list of texts, a text a step."""
    coins = np.random.default_rng(0)

    def step(index, text):
        return ExampleStep(
            pieces=[*[text] * rows, "unread"],
            output=text,
            is_edit=index % 4 == 1,
            probabilities={n: coins.random(rows).round(3).tolist() for n in ("solved", AWKWARD)},
            labels={"solved": int(index > 1), "always": 1, AWKWARD: None},
        )

    examples = [
        ExampleRun(texts[0], texts[0], texts[0], [step(*each) for each in enumerate(texts)])
        for texts in transcripts
    ]
    return dataclasses.replace(result, examples=examples)


def rows_of(result, name, analysis, predictor="probe"):
    table = result.to_frame().set_index(["property", "analysis", "predictor"]).sort_index()
    return table.loc[[(name, analysis, predictor)]]


def line(axes, label):
    (found,) = [each for each in axes.lines if each.get_label() == label]
    return found


def words(artist):
    """All the text of a figure or a panel, as a reader sees it."""
    shown = " ".join(text.get_text() for text in artist.findobj(Text))
    return " ".join(shown.replace(r"\$", "$").split())


def draw(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure
