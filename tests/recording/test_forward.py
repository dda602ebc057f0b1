import numpy as np
import pytest
import torch

from latentprog import ActivationRecorder
from latentprog.recording import ResidualStream, forward
from latentprog.recording.contexts import Context
from latentprog.recording.forward import Forward
from latentprog.recording.prefixes import read_contexts
from tests.recording.tiny import (
    FAMILIES,
    N_BLOCKS,
    WINDOW,
    assert_close,
    count_tokens,
    random_ids,
    reference,
    tiny_model,
)

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 128.0}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_equal_plain_hooks_at_any_depth_and_chunk_size(family, monkeypatch):
    monkeypatch.setattr(forward, "SMALL_CHUNK", 6)  # so that "auto" chunks, or slices the MLPs
    model, ids, positions = tiny_model(family), random_ids(5 * WINDOW), [37, 0, -1, 20, 20]
    expected = reference(model, ids)[:, positions]
    for layers in ([0], [1], [2, 3], range(N_BLOCKS + 1)):
        for chunk_size in ("auto", None, 13):
            recorder = ActivationRecorder(model, layers=layers, chunk_size=chunk_size)
            for layer, rows in recorder.capture(ids, positions).items():
                assert_close(rows, expected[layer])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_tree_of_contexts_equals_separate_passes(family):
    model, rng = tiny_model(family), np.random.default_rng(1)
    sequences = [random_ids(40).numpy()]
    for seed in range(1, 9):  # forks anywhere, with prefixes of one another among them
        parent = sequences[rng.integers(len(sequences))]
        tail = random_ids(int(rng.choice([0, 1, 25])), seed).numpy()
        sequences.append(np.concatenate([parent[: rng.integers(1, len(parent) + 1)], tail]))
    contexts = [Context(ids, np.unique(rng.integers(len(ids), size=6))) for ids in sequences]
    contexts += [contexts[0], Context(random_ids(9, 99).numpy(), np.array([3]))]
    rows = dict(read_contexts(Forward(ResidualStream(model), [2, N_BLOCKS], "auto"), contexts))
    for index, context in enumerate(contexts):
        expected = reference(model, context.ids)[[2, N_BLOCKS]]
        assert_close(rows[index].rows, expected[:, context.positions])


def test_no_work_is_done_past_the_deepest_layer_or_the_last_row():
    model, later = tiny_model(), []
    counts = count_tokens(model)
    for module in (model.model.layers[2], model.model.norm, model.lm_head):
        module.register_forward_pre_hook(lambda module, _: later.append(module))
    ActivationRecorder(model, layers=[2]).capture(random_ids(50), [9])
    assert (counts, later) == ([10], [])


@pytest.mark.parametrize(("family", "passes"), [("llama", 1), ("gemma3", 3), ("qwen3_5_moe", 3)])
def test_only_models_that_need_it_are_chunked_by_default(family, passes):
    model = tiny_model(family)
    counts = count_tokens(model)
    ActivationRecorder(model, layers=[1]).capture(random_ids(3 * forward.SMALL_CHUNK), [-1])
    assert len(counts) == passes


def test_a_users_hooks_see_every_token(monkeypatch):
    monkeypatch.setattr(forward, "SMALL_CHUNK", 4)
    model, ids, seen = tiny_model(), random_ids(30), []
    expected = reference(model, ids)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: seen.append(out[0]))
    model.model.layers[1].register_forward_hook(lambda _, __, out: seen.append(out[0]))
    ActivationRecorder(model, layers=[2]).capture(ids, [-1])
    assert len(seen[0]) == 30
    assert_close(seen[1], expected[2])


@pytest.mark.parametrize("rope", [LONGROPE, DYNAMIC], ids=lambda rope: rope["rope_type"])
def test_rope_that_depends_on_length_is_never_chunked_cut_or_padded(rope):
    model, ids = tiny_model(rope_parameters=dict(rope)), random_ids(40)
    with pytest.raises(ValueError, match="RoPE depends on"):
        ActivationRecorder(model, chunk_size=8)
    recorder = ActivationRecorder(model, layers=[3])
    assert_close(recorder.capture(ids, [5])[3], reference(model, ids)[3, [5]])
    means = recorder.pool([ids, ids[:10]], [[(5, 6)], [(5, 6)]], progress=False)
    assert_close(means[1, 0, 0], reference(model, ids[:10])[3, 5])


@pytest.mark.parametrize("family", FAMILIES)
def test_pooled_batches_equal_single_sequences(family):
    model = tiny_model(family)
    sequences = [random_ids(length, length) for length in (24, 40, 3, 25, 38)]
    spans = [[(1, len(ids) - 1), (len(ids) - 2, len(ids) - 1)] for ids in sequences]
    counts = count_tokens(model)
    means = ActivationRecorder(model, chunk_size=20).pool(sequences, spans, progress=False)
    assert counts == [2 * 39, 2 * 24, 2]
    for ids, own, pooled in zip(sequences, spans, means, strict=True):
        states = reference(model, ids)
        assert_close(pooled, torch.stack([states[:, start:end].mean(1) for start, end in own]))


def test_captured_rows_are_ordinary_tensors_in_the_models_dtype():
    rows = ActivationRecorder(tiny_model().bfloat16(), layers=[1]).capture([[1, 2, 3]], [])[1]
    assert (rows.shape, rows.dtype, rows.is_inference()) == ((0, 32), torch.bfloat16, False)


@pytest.mark.parametrize(
    ("ids", "positions", "message"),
    [
        ([1, 2], [2], "Position 2 is outside"),
        ([1, 400], [0], "outside the model's vocabulary"),
        ([[1, 2], [3, 4]], [0], "flat sequence"),
        ("text", [0], "flat sequence"),
        ([1, 2], [True, False], "integers"),
        ([], [], "0 tokens"),
        ([1] * 2049, [0], "2049 tokens"),
    ],
)
def test_capture_refuses_bad_input(ids, positions, message):
    with pytest.raises(ValueError, match=message):
        ActivationRecorder(tiny_model()).capture(ids, positions)


@pytest.mark.parametrize("spans", [[[(1, 1)]], [[(0, 4)]], [[(-1, 2)]], [(0, 1)]])
def test_pool_refuses_bad_spans(spans):
    with pytest.raises(ValueError, match="spans"):
        ActivationRecorder(tiny_model()).pool([[1, 2, 3]], spans)
