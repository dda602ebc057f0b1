import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from scipy.special import expit
from torch.utils._python_dispatch import TorchDispatchMode

import latentprog as lp
from latentprog.recording import ResidualStream
from tests.interventions.samples import (
    GREEDY,
    PAD,
    attachments,
    fitted_probe,
    padded_batch,
    recorded_scores,
)
from tests.recording.tiny import FAMILIES, count_tokens, random_ids, tiny_model, tiny_tokenizer

PROMPT = random_ids(5)[None]


def assert_as_recorded(model, probes, output, scores):
    """Every generated token but the last has the score that recording gives it."""
    n = scores.shape[1]
    assert np.isnan(scores[:, -1]).all()
    for row, own in zip(output, scores, strict=True):
        ids = row[(row != PAD).nonzero()[0, 0] :]
        expected = np.column_stack([recorded_scores(model, probe, ids) for probe in probes])
        np.testing.assert_allclose(own[:-1], expected[-n:-1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_live_scores_are_the_recorded_ones_in_a_padded_batch(family):
    model = tiny_model(family)
    probes = [fitted_probe(3), fitted_probe(0, seed=1, targets=2), fitted_probe(4, seed=2)]
    plain = model.generate(**padded_batch(), **GREEDY)
    with lp.Monitor(model, probes) as monitor:
        output = model.generate(**padded_batch(), **GREEDY)
    assert torch.equal(output, plain)
    assert monitor.names == ("probe 0", "probe 1[0]", "probe 1[1]", "probe 2")
    assert monitor.steps[0].ids.tolist() == output[:, -6:].tolist()
    assert_as_recorded(model, probes, output, monitor.scores)


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False},
        {"prefill_chunk_size": 3},  # the prompt's last piece is a single token
        {"cache_implementation": "static"},
        {"do_sample": True, "num_return_sequences": 2},
    ],
)
def test_other_ways_to_generate_give_the_recorded_scores(options):
    model, probe = tiny_model(), fitted_probe()
    with lp.Monitor(model, probe) as monitor:
        output = model.generate(**padded_batch(), **GREEDY | options)
    assert_as_recorded(model, [probe], output, monitor.scores)


def test_each_call_is_a_step_even_when_it_continues_a_cache_or_starts_from_embeddings():
    model, probe = tiny_model(), fitted_probe()
    cache = transformers.DynamicCache(config=model.config)
    with lp.Monitor(model, [probe]) as monitor:
        first = model.generate(PROMPT, past_key_values=cache, **GREEDY)
        second = model.generate(first, past_key_values=cache, **GREEDY)
        model.generate(inputs_embeds=model.model.embed_tokens(PROMPT), **GREEDY)
        model.generate(PROMPT, **GREEDY | {"max_new_tokens": 1})
    for output, step in zip((first, second, first), monitor.steps[:3], strict=True):
        assert_as_recorded(model, [probe], output, step.scores)
    expected = expit(recorded_scores(model, probe, second)[-6:-1]).mean()
    assert monitor.steps[1].mean_probabilities == pytest.approx(expected, abs=1e-5)
    assert np.isnan(monitor.steps[3].mean_probabilities).all()


@pytest.mark.parametrize("pad_is_end", [False, True])
def test_a_row_that_ends_early_has_the_scores_that_it_would_have_alone(pad_is_end):
    model, probe, batch, heard = tiny_model(), fitted_probe(), padded_batch(), []
    end = int(model.generate(**batch, **GREEDY)[0, -4])
    options = GREEDY | {"eos_token_id": end, "pad_token_id": end if pad_is_end else PAD}
    with lp.Monitor(model, probe, callback=lambda *token: heard.append(token)) as monitor:
        model.generate(batch["input_ids"][:1], **options)
        heard.clear()
        output = model.generate(**batch, **options)
    alone, together = (step.scores[0, :, 0] for step in monitor.steps)
    assert np.isnan(together).tolist() == [False, False, True, True, True, True]
    np.testing.assert_allclose(together[:3], alone, atol=1e-4)
    ids, probabilities = (np.stack(part, 1) for part in zip(*heard, strict=True))
    assert ids.tolist() == output[:, -6:-1].tolist()
    np.testing.assert_allclose(probabilities, monitor.probabilities[:, :-1], atol=1e-6)


def test_a_padding_token_that_the_model_writes_is_scored():
    model, probe = tiny_model(), fitted_probe()
    written = int(model.generate(PROMPT, **GREEDY)[0, -4])
    with lp.Monitor(model, probe) as monitor:
        output = model.generate(PROMPT, **GREEDY | {"pad_token_id": written, "eos_token_id": 399})
    assert_as_recorded(model, [probe], output, monitor.scores)


def test_a_plain_pass_scores_every_token_but_padding():
    model, probe, batch = tiny_model(), fitted_probe(), padded_batch()
    with lp.Monitor(model, probe) as monitor:
        model(**batch)
    assert np.isnan(monitor.scores[..., 0]).tolist() == (batch["input_ids"] == PAD).tolist()
    expected = recorded_scores(model, probe, batch["input_ids"][1, -4:])
    np.testing.assert_allclose(monitor.scores[1, -4:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("side", ["below", "above"])
def test_the_criterion_ends_each_row_when_its_window_passes_the_threshold(side):
    model, probe = tiny_model(), fitted_probe(property="solved")
    options = GREEDY | {"max_new_tokens": 12, "eos_token_id": 399}
    with lp.Monitor(model, probe) as monitor:
        free = model.generate(**padded_batch(), **options)
        windows = np.lib.stride_tricks.sliding_window_view(monitor.probabilities[:, :-1, 0], 3, 1)
        means = windows.mean(-1)
        threshold = float(np.quantile(means, 0.21 if side == "below" else 0.79))
        criteria = monitor.stopping_criteria("solved", window=3, **{side: threshold})
        stopped = model.generate(**padded_batch(), **options, stopping_criteria=criteria)
    passed = means < threshold if side == "below" else means > threshold
    lengths = np.where(passed.any(1), passed.argmax(1) + 4, 12)
    assert len(set(lengths)) > 1
    assert (stopped[:, 7:] != PAD).sum(1).tolist() == lengths.tolist()
    assert ((stopped == free[:, : stopped.shape[1]]) | (stopped == PAD)).all()
    assert np.isnan(monitor.scores[..., 0][stopped[:, 7:] == PAD]).all()
    with pytest.raises(RuntimeError, match="inside"):
        model.generate(PROMPT, **options, stopping_criteria=criteria)


def test_there_is_no_second_pass_and_no_wait_for_the_device_at_each_token(monkeypatch):
    model, waits = tiny_model(), []
    counts = count_tokens(model)

    class CountWaits(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            waits.extend(n for n in ("local_scalar", "nonzero") if n in function.__name__)
            return function(*args, **kwargs or {})

    for name in ("cpu", "tolist", "numpy"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, m=method: waits.append(m) or m(t))

    def count(tokens, **options):
        waits.clear()
        with CountWaits():
            model.generate(PROMPT, **GREEDY | {"max_new_tokens": tokens}, **options)
        return len(waits)

    plain = count(8) - count(3)
    with lp.Monitor(model, fitted_probe()) as monitor:
        criteria = monitor.stopping_criteria(below=1e-9, window=1)
        assert count(8, stopping_criteria=criteria) - count(3, stopping_criteria=criteria) == plain
    assert counts[:11] == counts[11:]
    with lp.Monitor(model, fitted_probe(), callback=lambda *_: None):
        assert count(8) - count(3) > plain


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"generation_config": transformers.GenerationConfig(num_beams=2)}, "beam search"),
        ({"assistant_model": tiny_model(seed=1)}, "speculative"),
        ({"prompt_lookup_num_tokens": 3}, "speculative"),
        ({"guidance_scale": 2.0}, "guidance"),
    ],
)
def test_decoding_that_reads_other_tokens_is_refused(options, message):
    model = tiny_model()
    before = attachments(model)
    with pytest.raises(ValueError, match=message), lp.Monitor(model, fitted_probe()):
        model.generate(PROMPT, **options)
    assert attachments(model) == before


def test_beams_in_the_models_own_config_and_hidden_passes_are_refused():
    model = tiny_model()
    guidance = transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor(2.0, model)
    with lp.Monitor(model, fitted_probe()):
        with pytest.raises(RuntimeError, match="2 forward passes"):
            model.generate(PROMPT, logits_processor=[guidance], **GREEDY)
        model.generation_config.num_beams = 2
        with pytest.raises(ValueError, match="beam search"):
            model.generate(PROMPT, **GREEDY)
        assert model.generate(PROMPT, num_beams=1, **GREEDY).shape == (1, 11)


def test_monitors_nest_and_see_the_steering_around_them():
    model, probe = tiny_model(), fitted_probe()
    before = attachments(model)
    with (
        lp.Monitor(model, probe) as outer,
        lp.steer(model, probe, 2.0, positions="generated"),
        lp.Monitor(model, probe) as inner,
    ):
        model.generate(PROMPT, **GREEDY)
    rise = (inner.scores - outer.scores)[:, :-1]
    np.testing.assert_allclose(rise, 2 * probe.score_std_[0], atol=1e-4)
    assert attachments(model) == before


def test_a_probe_must_say_where_it_reads_and_be_this_models():
    model = tiny_model()
    with pytest.raises(ValueError, match="Pass layer="):
        lp.Monitor(model, fitted_probe(None))
    with lp.Monitor(model, {"mine": fitted_probe(None)}, layer=2) as monitor:
        output = model.generate(PROMPT, **GREEDY)
    assert monitor.names == ("mine",)
    assert_as_recorded(model, [fitted_probe(2)], output, monitor.scores)
    with pytest.raises(ValueError, match="an integer"):
        lp.Monitor(model, fitted_probe(None), layer=[1, 2])
    with pytest.raises(ValueError, match="reads layer 2, not 3"):
        lp.Monitor(model, fitted_probe(2), layer=3)
    with pytest.raises(ValueError, match="another model"):
        lp.Monitor(
            model, fitted_probe(model_fingerprint=ResidualStream(tiny_model(seed=1)).fingerprint)
        )
    with pytest.raises(ValueError, match="no probe 'other'"):
        monitor.stopping_criteria("other", below=0.1)
    with pytest.raises(ValueError, match="`below` or `above`"):
        monitor.stopping_criteria()
    with pytest.raises(TypeError, match="LinearProbe"):
        lp.Monitor(model, [])


@pytest.mark.parametrize("cached", [True, False])
def test_a_transformer_bridge_is_monitored_and_steered_in_its_own_loop(cached):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model, probe = tiny_model(), fitted_probe()
    bridge = build_bridge_from_module(
        copy.deepcopy(model), "LlamaForCausalLM", hf_config=model.config
    )
    options = {"max_new_tokens": 6, "do_sample": False, "verbose": False, "eos_token_id": 399}
    with lp.Monitor(bridge, probe) as monitor:
        output = bridge.generate(PROMPT, use_past_kv_cache=cached, **options)
    assert_as_recorded(model, [probe], output, monitor.scores)
    for positions in (None, "generated", [-1, 6]):
        with lp.steer(bridge, probe, 9.0, positions=positions):
            steered = bridge.generate(PROMPT, use_past_kv_cache=cached, **options)
        with lp.steer(model, probe, 9.0, positions=positions):
            assert torch.equal(steered, model.generate(PROMPT, **GREEDY))
        assert not torch.equal(steered, output)
    assert "generate" not in vars(bridge)


def test_an_nnsight_model_is_monitored_and_steered(tmp_path):
    model, probe = tiny_model(), fitted_probe()
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    probe.save(tmp_path / "probe")
    # In a process of its own, since importing nnsight patches torch and every Python object.
    script = f"""
import nnsight, numpy, torch, transformers, latentprog as lp
tokenizer = transformers.AutoTokenizer.from_pretrained(".")
model = nnsight.TransformersModel(".", task="text-generation", tokenizer=tokenizer)
probe, ids = lp.LinearProbe.load("probe"), torch.tensor({PROMPT.tolist()})
with lp.steer(model, probe, 9.0, positions="generated"), lp.Monitor(model, [probe]) as monitor:
    model.generate(ids, **{GREEDY})
    with model.generate(ids, **{GREEDY}):
        pass
numpy.save("scores.npy", [step.scores for step in monitor.steps])
"""
    (tmp_path / "script.py").write_text(script)
    subprocess.run([sys.executable, "script.py"], check=True, cwd=tmp_path)
    with lp.steer(model, probe, 9.0, positions="generated"), lp.Monitor(model, probe) as monitor:
        model.generate(PROMPT, **GREEDY)
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), [monitor.scores] * 2, atol=1e-4)
