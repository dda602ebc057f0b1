"""Every result prints, tabulates, exports and saves in one way, and every estimator saves."""

from pathlib import Path

import markdown
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from sklearn.base import BaseEstimator

import latentprog as lp
from latentprog._results import Result
from latentprog.interventions import PatchingResult, SteeringResult, best_of_n, early_stopping
from latentprog.trajectories import ProgramVersion
from tests.horizon.planted import planted_study, sweep
from tests.test_reprs import public_classes

FIXTURES = Path(__file__).parent / "fixtures"
NAME = r"*a*_b_ | <i>[x](y) $z$ 5% & #{\}"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    store, runs = planted_study(tmp_path_factory.mktemp("store"), 1, tasks=30, rollouts=4, steps=8)
    runs = [run.with_labels(NAME, run.labels("solved")[-1]) for run in runs]
    result = sweep(store, runs, 1, folds=2, resamples=50)
    edited = runs[0].replace(versions=[ProgramVersion(step) for step in (-1, 0, 3)])
    return [
        result,
        result.by_step(NAME),
        result.compare(result),
        result.transfer(store, runs, own=result),
        lp.latent_trajectory(store, edited, 1),
        early_stopping(result, "solved"),
        best_of_n(result, "solved"),
        SteeringResult.load(FIXTURES / "experiment-v1"),
        PatchingResult.load(FIXTURES / "experiment-v1"),
        lp.EquivalenceResult.load(FIXTURES / "equivalence-v1"),
    ]


def cells(html):
    rows = BeautifulSoup(html, "html.parser").find_all("tr")
    return [[cell.get_text() for cell in row.find_all(["th", "td"])] for row in rows]


def test_all_results_load_whole_from_one_folder_under_home(results, tmp_path, monkeypatch):
    assert set(map(type, results)) == {
        kind for kind in public_classes() if hasattr(kind, "to_frame")
    }
    monkeypatch.setenv("HOME", str(tmp_path))
    for result in results:
        result.save("~/results")
    assert len(list((tmp_path / "results").iterdir())) == len(results)
    for result in results:
        loaded = type(result).load("~/results")
        assert isinstance(loaded, Result) and str(loaded) == str(result)
        pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
        assert loaded.plot().axes
        assert getattr(loaded, "rules", None) == getattr(result, "rules", None)


def test_markdown_renders_as_the_notebooks_table_with_names_as_text(results):
    for result in results:
        rendered = markdown.markdown(result.to_markdown(), extensions=["tables"])
        assert cells(rendered) == cells(result._repr_html_())
    assert cells(results[0]._repr_html_())[2][0] == NAME


def test_latex_has_the_same_rows_with_names_as_text(results):
    lines = results[0].to_latex().splitlines()
    assert lines[0].startswith(r"\begin{tabular}") and lines[-1] == r"\end{tabular}"
    name = r"{}*a*\_b\_ $|$ $<$i$>$[x](y) \$z\$ 5\% \& \#\{\textbackslash{}\}"
    assert lines[5].startswith(f"{name} & ") and r"$\geq$ 1" in lines[4]
    assert lines[5].count(" & ") == lines[2].count(" & ")


def test_a_result_of_version_1_opens():
    assert lp.interventions.BestOfN.load(FIXTURES / "result-v1").to_frame()["n"].tolist() == [
        1,
        2,
        3,
        4,
    ]


def estimators():
    """Each one fitted, with the rows. The fixtures hold these same fits."""
    groups = np.arange(24) // 4
    x = np.random.default_rng(0).normal(size=(24, 5)) + groups[:, None]
    return x, {
        "contrastive-pca": lp.ContrastivePCA(2, alpha=0.5).fit(x, x[:8]),
        "contrastive-probe": lp.ContrastiveProbe(2, steps=2).fit(x, groups),
    }


def test_every_estimator_loads_from_its_own_file_and_from_version_1(tmp_path):
    x, fitted = estimators()
    public = {kind for kind in public_classes() if issubclass(kind, BaseEstimator)}
    # The probes' files, with those of version 1, are tested in tests/probes.
    probes = {lp.LinearProbe, lp.MeanDifferenceProbe, lp.AttentionProbe, lp.RidgeProbe}
    assert {*probes, *map(type, fitted.values())} == public
    for name, estimator in fitted.items():
        estimator.save(tmp_path / name)
        for path in (tmp_path / name, FIXTURES / f"{name}-v1.safetensors"):
            loaded = type(estimator).load(path)
            assert loaded.get_params() == estimator.get_params()
            np.testing.assert_allclose(loaded.transform(x), estimator.transform(x), atol=1e-3)
        with pytest.raises(ValueError, match=r"not a latentprog\.probe file"):
            lp.LinearProbe.load(tmp_path / name)
