"""The patching experiment, on a model whose causal direction is known."""

import dataclasses
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

import latentprog as lp
from latentprog.equivalence import Embeddings, Program
from latentprog.interventions import PatchingResult, patching_experiment
from latentprog.interventions.directions import random_basis
from latentprog.interventions.experiments.patching import losses
from latentprog.recording import ResidualStream
from tests.interventions.planted import (
    CAUSAL,
    LAYER,
    UNUSED,
    planted_model,
    planted_tokenizer,
)
from tests.recording.tiny import FAMILIES, WIDTH, count_tokens, random_ids, reference, tiny_model

# Algorithm a is a row of "a", which is high along both directions; b is low along both.
PROGRAMS = [
    Program(f"task{task}", algorithm, "1", language, spell(algorithm) * (6 + task))
    for task, algorithm in product(range(14), "ab")
    for language, spell in (("python", str.lower), ("rust", str.upper))
]
RECIPIENTS = PROGRAMS[:40]


@pytest.fixture
def planted():
    recorder = lp.ActivationRecorder(planted_model(), planted_tokenizer(), layers=[LAYER])
    ids = [recorder.tokenizer(program.source)["input_ids"] for program in PROGRAMS]
    means = recorder.pool(ids, [[(1, len(own))] for own in ids], progress=False)
    return recorder, Embeddings(
        means,
        [program.key for program in PROGRAMS],
        layers=[LAYER],
        readouts=["mean"],
        prompts=[program.source for program in PROGRAMS],
        model_fingerprint=recorder.stream.fingerprint,
    )


def run(planted, recipients=RECIPIENTS, out=None, **options):
    return patching_experiment(*planted, recipients, out, layer=LAYER, progress=False, **options)


def test_the_causal_direction_is_told_from_the_unused_one(planted):
    causal, unused = (
        run(planted, subspace=d).to_frame().set_index("effect") for d in (CAUSAL, UNUSED)
    )
    for effect in ("ablate", "other less same"):
        assert causal.loc[effect, "difference_low"] > 0.3
        assert abs(unused.loc[effect, "subspace"]) < 1e-3
        assert unused.loc[effect, "difference_low"] < 0
    # The head gives the right letter a lead of 2 · 100 · √64 / 1000 logits, which a swap reverses.
    assert causal.loc["other less same", "subspace"] == pytest.approx(1.6, abs=1e-3)
    assert abs(causal.loc["patch, same algorithm", "subspace"]) < 1e-3


def test_the_default_subspace_is_fitted_without_the_recipients_tasks(planted):
    recorder, embeddings = planted
    result = run(planted, rank=1)
    assert result.to_frame()["subspace"].iloc[-1] == pytest.approx(1.6, abs=1e-2)
    assert (result.observations["language"] != result.observations["donor_language"]).all()
    assert len(result.plot().axes) == 2
    # If the other tasks differ only along the unused direction, that is all that it can find.
    rows = embeddings.activations.double().numpy()
    rows[40:] -= (rows[40:] @ CAUSAL)[..., None] * CAUSAL
    blinded = run((recorder, dataclasses.replace(embeddings, activations=rows)), rank=1)
    assert abs(blinded.to_frame()["subspace"].iloc[-1]) < 1e-2


@pytest.mark.parametrize("family", FAMILIES)
def test_the_shared_pass_equals_separate_patches_and_its_control_has_their_norm(family):
    model, ids, generator = tiny_model(family), random_ids(16), np.random.default_rng(0)
    stream, donors = ResidualStream(model), generator.normal(size=(2, WIDTH))
    basis, control = (random_basis(generator, 4, WIDTH) for _ in range(2))

    def loss():
        return torch.nn.functional.cross_entropy(model(ids[None]).logits[0, 3:-1], ids[4:]).item()

    expected, controls, clean = [loss()], [], reference(model, ids)[2].numpy()
    for donor in donors:
        with lp.patch(model, donor, layer=2, positions=slice(1, None), subspace=basis):
            expected.append(loss())
        move, aimless = ((donor - clean) @ rows.T @ rows for rows in (basis, control))
        scale = np.linalg.norm(move, axis=1) / np.linalg.norm(aimless, axis=1)
        with lp.patch(
            model, (clean + scale[:, None] * aimless)[1:], layer=2, positions=range(1, 16)
        ):
            controls.append(loss())
    found = losses(stream, 2, ids.tolist(), donors, basis, control)
    np.testing.assert_allclose(found, expected + controls, atol=1e-4)


def test_an_interrupted_experiment_resumes_to_the_same_result(planted, tmp_path):
    model = planted[0].stream.model
    whole, counts = run(planted, rank=1), count_tokens(model)

    def interrupt(*_):
        if len(counts) == 2 + 10:  # Two passes examine the model.
            raise KeyboardInterrupt

    model.lm_head.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(planted, out=tmp_path, rank=1)
    assert "2 of 10 tasks" in repr(PatchingResult.load(tmp_path))
    assert run(planted, out=tmp_path, rank=1).observations.equals(whole.observations)
    assert len(counts) == 2 + 10 + 2 + 32
    with pytest.raises(ValueError, match="another experiment: subspace is"):
        run(planted, out=tmp_path, subspace=CAUSAL)


def test_what_would_mislead_is_refused(planted):
    recorder, embeddings = planted
    with pytest.raises(ValueError, match="another model"):
        run((recorder, dataclasses.replace(embeddings, model_fingerprint="0" * 16)))
    with pytest.raises(ValueError, match="some of the tasks"):
        run(planted, PROGRAMS)
    with pytest.raises(ValueError, match="not the one that was embedded"):
        run(planted, [dataclasses.replace(PROGRAMS[0], source="abab")])
    with pytest.raises(ValueError, match="no donors"):
        run(planted, [dataclasses.replace(PROGRAMS[0], algorithm="c")])


def test_version_1_opens():
    result = PatchingResult.load(Path(__file__).parents[1] / "fixtures" / "experiment-v1")
    assert result.to_frame()["subspace"].iloc[-1] == pytest.approx(1.6, abs=1e-3)
