import numpy as np
import pytest
import torch
import transformers

import latentprog as lp
from latentprog.recording import ResidualStream
from tests.interventions.samples import (
    GREEDY,
    attachments,
    fitted_probe,
    padded_batch,
    training_rows,
)
from tests.recording.tiny import FAMILIES, WIDTH, assert_close, random_ids, reference, tiny_model

IDS = random_ids(9)
DIRECTIONS = np.random.default_rng(0).normal(size=(3, WIDTH))


def projector(directions):
    return torch.tensor(np.linalg.pinv(directions) @ directions).float()


def steered_columns(model, positions, **options):
    """Which columns of a generated batch are changed, in whichever pass reads them last."""
    stream, before, changed = ResidualStream(model), [], []
    with (
        stream.hooks({2: before.append}),
        lp.steer(model, fitted_probe(), 1.0, positions=positions),
        stream.hooks({2: lambda hidden: changed.append((hidden != before[-1]).any(-1))}),
    ):
        model.generate(**options.pop("batch", padded_batch()), **GREEDY | options)
    rows = torch.cat(changed, 1) if options.get("use_cache", True) else changed[-1]
    assert (rows == rows[0]).all()
    return rows[0].nonzero()[:, 0].tolist()


@pytest.mark.parametrize("layer", [0, 2, 4])
def test_a_strength_is_a_standard_deviation_along_the_direction_in_the_models_units(layer):
    model, probe = tiny_model(), fitted_probe(layer)
    plain = reference(model, IDS)
    with lp.steer(model, probe, strength=-3.0):
        steered = reference(model, IDS)
    unit = probe.coef_[0] / np.linalg.norm(probe.coef_[0])
    expected = -3 * (training_rows() @ unit).std() * unit
    np.testing.assert_allclose((steered - plain)[layer], np.tile(expected, (9, 1)), atol=1e-4)
    assert torch.equal(steered[:layer], plain[:layer])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strength_zero_and_unchosen_positions_keep_every_bit(dtype):
    model, probe = tiny_model().to(dtype), fitted_probe()
    plain = reference(model, IDS)
    with lp.steer(model, probe, 0):
        assert torch.equal(reference(model, IDS), plain)
    with lp.ablate(model, probe, positions=[3, -2]):
        ablated = reference(model, IDS)
    assert ablated.dtype == dtype
    assert (ablated != plain)[2].any(-1).nonzero()[:, 0].tolist() == [3, 7]


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        (None, list(range(12))),
        ("generated", [7, 8, 9, 10, 11]),
        (-1, [6]),
        ([9, -2, 40], [5, 9]),
        (slice(-1, None), [6, 7, 8, 9, 10, 11]),
        (slice(5, 9), [5, 6, 7, 8]),
    ],
)
def test_positions_are_columns_however_the_model_generates(positions, expected, options):
    assert steered_columns(tiny_model(), positions, **options) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_positions_in_every_family_with_padding_and_without(family):
    for lengths in ((7, 4), (7, 7)):
        assert steered_columns(tiny_model(family), [5, 9], batch=padded_batch(lengths)) == [5, 9]


def test_a_prompt_in_pieces_is_right_or_refused():
    model = tiny_model()
    assert steered_columns(model, "generated", prefill_chunk_size=3) == [7, 8, 9, 10, 11]
    assert steered_columns(model, [4, 6], prefill_chunk_size=3) == [4, 6]
    with pytest.raises(ValueError, match="in pieces"):
        steered_columns(model, -1, prefill_chunk_size=3)
    recorder = lp.ActivationRecorder(model, layers=[4], chunk_size=4)
    with lp.steer(model, fitted_probe(), 2.0, positions=[1, 6]):
        assert_close(recorder.capture(IDS)[4], reference(model, IDS)[4])
    with (
        pytest.raises(ValueError, match="in pieces"),
        lp.steer(model, fitted_probe(), 2, positions=-1),
    ):
        recorder.capture(IDS)


@pytest.mark.parametrize("positions", [None, slice(10, None)])
def test_fixed_positions_are_right_under_beams_and_speculation(positions):
    model, ids = tiny_model(), IDS[None]
    with lp.steer(model, fitted_probe(), 6.0, positions=positions):
        greedy = model.generate(ids, **GREEDY)
        speculated = model.generate(ids, assistant_model=tiny_model(seed=1), **GREEDY)
        beams = [model.generate(ids, num_beams=3, use_cache=c, **GREEDY) for c in (True, False)]
    assert torch.equal(speculated, greedy)
    assert torch.equal(*beams)
    assert not torch.equal(greedy, model.generate(ids, **GREEDY))


def test_ablation_removes_the_span_of_skewed_and_repeated_directions_and_nothing_else():
    model = tiny_model()
    plain, inside = reference(model, IDS)[1], projector(DIRECTIONS)
    directions = np.vstack([DIRECTIONS * [[1e-9], [1], [1e4]], DIRECTIONS[0] + DIRECTIONS[1]])
    with lp.ablate(model, directions, layer=[1, 3]):
        ablated = reference(model, IDS)
    assert_close(ablated[1], plain - plain @ inside)
    assert (ablated[3] @ inside).abs().max() < 1e-5 < (ablated[2] @ inside).abs().max()
    with lp.ablate(model, directions, layer=1, mean=plain.mean(0)):
        assert_close(reference(model, IDS)[1], plain + (plain.mean(0) - plain) @ inside)


def test_probes_and_contrastive_pca_are_subspaces():
    model, probe = tiny_model(), fitted_probe(targets=3)
    with lp.ablate(model, probe):
        scores = probe.decision_function(reference(model, IDS)[2])
    np.testing.assert_allclose(scores, np.tile(probe.intercept_, (9, 1)), atol=1e-5)
    cpca = lp.ContrastivePCA(4).fit(training_rows(), training_rows(1))
    with lp.ablate(model, cpca, layer=2, mean=cpca.mean_):
        assert np.abs(cpca.transform(reference(model, IDS)[2])).max() < 1e-5


def test_a_whole_patch_makes_the_recipient_the_donor():
    model, donor_ids = tiny_model(), random_ids(9, seed=1)
    donor = lp.ActivationRecorder(model, layers=[2]).capture(donor_ids)
    expected = model(donor_ids[None]).logits
    with lp.patch(model, donor):
        assert_close(model(IDS[None]).logits, expected)


def test_a_patch_inside_a_subspace_follows_the_order_of_its_positions():
    model = tiny_model()
    donor, expected = reference(model, random_ids(9, seed=1))[2], reference(model, IDS)[2]
    expected[[8, 2]] += (donor[:2] - expected[[8, 2]]) @ projector(DIRECTIONS)
    with lp.patch(model, donor[:2], layer=2, positions=[-1, 2], subspace=DIRECTIONS):
        assert_close(reference(model, IDS)[2], expected)


def test_each_row_of_a_batch_can_have_its_own_donor():
    model, seen, donors = tiny_model(), [], torch.randn(3, 2, WIDTH)
    with (
        lp.patch(model, donors, layer=2, positions=[8, 6]),
        ResidualStream(model).hooks({2: seen.append}),
    ):
        model.generate(**padded_batch(), **GREEDY)
        assert torch.equal(torch.cat(seen, 1)[:, [8, 6]], donors)
        with pytest.raises(ValueError, match="batch of 3"):
            model(IDS[None])


@pytest.mark.parametrize("interruption", [None, KeyboardInterrupt])
def test_edits_nest_in_order_and_leave_the_model_as_it_was(interruption):
    model, probe = tiny_model(), fitted_probe()
    before, plain = attachments(model), reference(model, IDS)
    try:
        with lp.steer(model, probe, 5.0, positions=slice(-4, None)), lp.ablate(model, probe):
            with lp.steer(model, probe, 1.0), lp.steer(model, probe, 2.0):
                scores = probe.decision_function(reference(model, IDS)[2])
            if interruption:
                raise interruption
    except KeyboardInterrupt:
        pass
    np.testing.assert_allclose(scores, probe.intercept_[0] + 3 * probe.score_std_[0], atol=1e-4)
    assert attachments(model) == before
    assert torch.equal(reference(model, IDS), plain)


def test_gradients_pass_through_an_edit_that_was_first_used_in_inference_mode():
    model = tiny_model()
    with lp.ablate(model, DIRECTIONS, layer=2):
        with torch.inference_mode():
            model(IDS[None])
        model(IDS[None]).logits.sum().backward()
    assert model.model.embed_tokens.weight.grad.any()


@pytest.mark.parametrize("edit", [lambda *args: lp.steer(*args, 0.0), lp.ablate])
def test_a_probe_from_another_model_is_refused(edit):
    model = tiny_model()
    own, other = (ResidualStream(m).fingerprint for m in (model, tiny_model(seed=1)))
    narrow = lp.LinearProbe(layer=1).fit(training_rows()[:, :8], np.arange(200) % 2)
    for probe in (fitted_probe(model="gpt2"), fitted_probe(model_fingerprint=other), narrow):
        with pytest.raises(ValueError, match="another model"):
            edit(model, probe)
    with edit(model, fitted_probe(model="a copy elsewhere", model_fingerprint=own)):
        assert model(IDS[None]).logits.isfinite().all()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: lp.steer(m, fitted_probe(None), 1), "Pass layer="),
        (lambda m: lp.steer(m, fitted_probe(), 1, layer=5), "out of range"),
        (lambda m: lp.steer(m, lp.LinearProbe(layer=1), 1), "not fitted"),
        (lambda m: lp.steer(m, fitted_probe(), float("nan")), "finite"),
        (lambda m: lp.steer(m, fitted_probe(targets=2), 1), "target="),
        (lambda m: lp.steer(m, fitted_probe(targets=2), 1, target=2), "target="),
        (lambda m: lp.steer(m, fitted_probe(), 1, positions="last"), "positions must be"),
        (lambda m: lp.steer(m, fitted_probe(), 1, positions=[]), "positions must be"),
        (lambda m: lp.steer(m, fitted_probe(), 1, positions=[8, -1]), "repeat"),
        (lambda m: lp.steer(m, fitted_probe(), 1, positions=-10), "before the prompt"),
        (lambda m: lp.steer(m, fitted_probe(), 1, positions=9), "never read"),
        (lambda m: lp.steer(m, fitted_probe(), 1, positions="generated"), "model.generate"),
        (lambda m: lp.ablate(m, np.zeros(WIDTH), layer=1), "not all 0"),
        (lambda m: lp.patch(m, DIRECTIONS, layer=1, positions=[1, 2]), "as many states"),
        (lambda m: lp.patch(m, {2: DIRECTIONS}, layer=1), "has layers"),
        (lambda m: lp.patch(m, np.full(WIDTH, np.nan), layer=1), "not finite"),
    ],
)
def test_bad_input_gets_a_clear_error(edit, message):
    model = tiny_model()
    with pytest.raises(ValueError, match=message), edit(model):
        model(IDS[None])


def test_an_edit_acts_only_inside_its_block_and_can_be_used_again():
    model = tiny_model()
    plain, edit = reference(model, IDS), lp.steer(model, fitted_probe(), 2.0, positions=-1)
    assert "only inside `with`" in repr(edit)
    assert torch.equal(reference(model, IDS), plain)
    for length in (9, 4):
        with edit:
            changed = reference(model, IDS[:length])[2] - plain[2, :length]
            with pytest.raises(RuntimeError, match="already on"), edit:
                pass
        assert (changed.abs().amax(-1) > 1e-3).nonzero()[:, 0].tolist() == [length - 1]


@pytest.mark.parametrize("direction", ["full_correctness", {"a": 1}, object()])
def test_what_is_no_direction_is_refused_by_its_type(direction):
    with pytest.raises(TypeError, match=f"fitted probe or an array.*{type(direction).__name__}"):
        lp.steer(tiny_model(), direction, 1.0, layer=1)


def effects(model, edit, rows, side, **options):
    """What an edit does to the logits of each row's own tokens, when the rows are padded."""
    width = max(map(len, rows))
    spans = [slice(width - len(r), None) if side == "left" else slice(len(r)) for r in rows]
    ids, mask = torch.zeros(2, len(rows), width, dtype=torch.long)
    for number, (row, span) in enumerate(zip(rows, spans, strict=True)):
        ids[number, span], mask[number, span] = row, 1
    with edit, torch.no_grad():
        logits = model(input_ids=ids, attention_mask=mask, **options).logits
    return [own[span] for own, span in zip(logits, spans, strict=True)]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_row_is_edited_as_it_is_alone(side):
    model, rng = tiny_model(), np.random.default_rng(0)
    for seed in range(8):
        rows = [random_ids(int(length), seed) for length in rng.integers(4, 12, 3)]
        donor = rng.normal(size=(3, WIDTH))
        for edit in (
            lp.steer(model, DIRECTIONS[0], 1.0, layer=2, positions=-int(rng.integers(1, 5))),
            lp.ablate(model, DIRECTIONS, layer=2, positions=slice(-3, None)),
            lp.patch(model, donor, layer=2),
            lp.patch(model, donor, layer=2, positions=[-1, -4, -2]),
        ):
            for row, together in zip(rows, effects(model, edit, rows, side), strict=True):
                assert_close(together, effects(model, edit, [row], side)[0], 1e-4)


@pytest.mark.parametrize(
    ("side", "positions"),
    [("left", 0), ("left", -5), ("left", slice(3)), ("right", [4, 5]), ("right", slice(4, None))],
)
def test_an_edit_that_a_row_would_miss_is_refused(side, positions):
    model = tiny_model()
    edit = lp.steer(model, DIRECTIONS[0], 1.0, layer=2, positions=positions)
    with pytest.raises(ValueError, match="fall on padding in row 1"):
        effects(model, edit, [IDS, IDS[:3]], side)
    if side == "left":
        with pytest.raises(ValueError, match="fall on padding"), edit:
            model.generate(**padded_batch(), cache_implementation="static", **GREEDY)
    edit = lp.patch(model, DIRECTIONS[:2], layer=2, positions=[0, 8])
    with pytest.raises(ValueError, match="fall on padding"):
        effects(model, edit, [IDS, IDS[:3]], side)


@pytest.mark.parametrize("positions", ["generated", slice(9, None), list(range(9, 14))])
def test_mamba_is_steered_at_its_generated_tokens(positions):
    torch.manual_seed(0)
    shape = {"num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 1, "chunk_size": 16}
    config = transformers.Mamba2Config(
        vocab_size=400, hidden_size=WIDTH, num_hidden_layers=4, **shape
    )
    model, vector = (
        transformers.Mamba2ForCausalLM(config).eval(),
        torch.tensor(DIRECTIONS[0]).float(),
    )

    def logits():
        options = {"output_logits": True, "return_dict_in_generate": True}
        return torch.cat(model.generate(IDS[None], **GREEDY, **options).logits)

    with lp.steer(model, vector, 2.0, layer=2, positions=positions):
        steered = [logits(), logits()]
    model.backbone.layers[1].register_forward_hook(
        lambda _, __, out: out + 2 * vector * (out.shape[1] == 1)
    )
    for each in steered:
        assert_close(each, logits())
