"""Kinds, pooling, sites and log-probabilities, each against a plain pass of the whole model."""

import numpy as np
import pytest
import torch
from transformers import BloomConfig, BloomForCausalLM, OPTConfig, OPTForCausalLM

import latentprog as lp
from latentprog.recording import confidence
from latentprog.recording.kinds import KINDS, token_kinds
from latentprog.recording.tokenizing import Codec
from latentprog.trajectories import Message, ToolCall
from tests.recording.test_recorder import LAYERS, TOKENIZER, record, spelled_turns
from tests.recording.tiny import (
    FAMILIES,
    SHAPE,
    assert_close,
    count_tokens,
    random_ids,
    reference,
    tiny_model,
    tiny_run,
)

RUNS = [tiny_run(name, reasoning=True, calls=True) for name in ("one", "other")]
LS = ToolCall("bash", {"command": "ls"}, inline=True, command="ls")
CALL = ToolCall("bash", {"command": "ls"})


def spoken(content="", reasoning=None, *calls):
    return Message("assistant", content, reasoning, calls)


@pytest.mark.parametrize(
    ("message", "parts"),
    [
        (
            spoken("Look.", "Hm.", CALL),
            [
                ("reasoning", "<think>Hm.</think>\n"),
                ("content", "Look."),
                ("action", "<c>bash</c>"),
            ],
        ),
        (spoken("", "Hm.", CALL), [("reasoning", "Hm.</think>"), ("action", "<c>bash ls</c>")]),
        (spoken("Done.", None, CALL), [("action", "<c>bash ls</c>"), ("content", "Done.")]),
        (
            spoken("Run ls:\n```bash\nls\n```\nso ls shows it.", None, LS),
            [
                ("content", "Run ls:\n"),
                ("action", "```bash\nls\n```"),
                ("content", "\nso ls shows it."),
            ],
        ),
        (spoken("So\n```sh\nrm a\n```"), [("content", "So\n"), ("action", "```sh\nrm a\n```")]),
        (spoken("As in\n```python\nx\n```"), [("content", "As in\n```python\nx\n```")]),
        (spoken("```python\nx\n```", None, LS), [("action", "```python\nx\n```")]),
        (
            spoken("<think>```bash\nls\n```?</think>No."),
            [("reasoning", "<think>```bash\nls\n```?</think>"), ("content", "No.")],
        ),
        (
            None,
            [
                ("reasoning", "Hm</think>"),
                ("content", "Go."),
                ("action", "<tool_call>a</tool_call>"),
            ],
        ),
        (None, [("reasoning", "<think>It was cut")]),
    ],
)
def test_each_token_has_the_kind_of_its_part(message, parts):
    reply = Codec(TOKENIZER).encode("".join(text for _, text in parts) + "<|end|>")
    expected = [kind for kind, text in parts for _ in TOKENIZER.encode(text)] + [parts[-1][0]]
    assert [KINDS[kind] for kind in token_kinds(message, reply)] == expected


@pytest.mark.parametrize("forget", [False, True])
@pytest.mark.parametrize("chunk_size", ["auto", 7])
def test_pooled_rows_are_the_means_of_each_steps_tokens_of_a_kind(tmp_path, forget, chunk_size):
    options = {"chunk_size": chunk_size, "template_options": {"forget": forget}}
    tokens = record(RUNS, tmp_path / "tokens", stride=1, recorder=options)
    pooled = record(RUNS, tmp_path / "pooled", pool="step", recorder=options)
    for run in RUNS:
        cells = list(zip(pooled.steps(run.id), pooled.kinds(run.id), strict=True))
        assert cells == [(step, kind) for step in range(3) for kind in KINDS]
        own = [(tokens.steps(run.id) == t) & (tokens.kinds(run.id) == kind) for t, kind in cells]
        assert pooled.counts(run.id).tolist() == [each.sum() for each in own]
        assert "".join(pooled.row_texts(run.id)) == "".join(tokens.row_texts(run.id))
        for layer in LAYERS:
            means = torch.stack([tokens.rows(run.id, layer)[each].mean(0) for each in own])
            assert_close(pooled.rows(run.id, layer), means)


def test_a_kind_that_comes_twice_in_a_step_is_one_row_in_the_models_dtype(tmp_path):
    reply = spoken("First\n```bash\nls\n```\nand last.", None, LS)
    runs = [lp.Trajectory("run", messages=[Message("user", "Go."), reply])]
    model = tiny_model().bfloat16()
    tokens = record(runs, tmp_path / "tokens", model, stride=1)
    pooled = record(runs, tmp_path / "pooled", model, pool="step")
    assert pooled.kinds("run").tolist() == ["action", "content"]
    content = tokens.rows("run", 2)[tokens.kinds("run") == "content"]
    assert torch.equal(pooled.rows("run", 2)[1], content.float().mean(0).bfloat16())


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probabilities_are_those_of_the_models_own_logits(tmp_path, family, monkeypatch):
    monkeypatch.setattr(confidence, "MAX_LOGITS", 400 * 50)
    model = tiny_model(family)
    if family == "granite":
        model.config.logits_scaling = 3.0
    if family == "gemma4":
        model.config.text_config.final_logit_softcapping = 0.5
    options = {"layers": [1], "template_options": {"forget": True}}
    store = record(RUNS, tmp_path, model, stride=200, logprobs=True, recorder=options)
    for run in RUNS:
        found = store.logprobs(run.id)
        for step, (prompt, reply) in enumerate(spelled_turns(run, forget=True)):
            with torch.no_grad():
                logits = model(input_ids=torch.tensor([prompt + reply])).logits[0]
            guess = torch.distributions.Categorical(logits=logits[len(prompt) - 1 : -1])
            own = found.steps == step
            np.testing.assert_allclose(
                found.logprobs[own], guess.log_prob(torch.tensor(reply)), 1e-4
            )
            np.testing.assert_allclose(found.entropies[own], guess.entropy(), 1e-4)


def test_the_head_sees_few_tokens_at_once_and_no_token_is_read_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(confidence, "MAX_LOGITS", 400 * 50)
    model, sizes = tiny_model(), []
    head = model.lm_head.forward
    model.lm_head.forward = lambda states: (sizes.append(states.shape[1]), head(states))[1]
    counts = count_tokens(model)
    record(RUNS, tmp_path / "plain", model, pool="step")
    plain = sum(counts)
    record(RUNS, tmp_path / "sure", model, pool="step", logprobs=True)
    assert (max(sizes), sum(counts)) == (50, 2 * plain)


@pytest.mark.parametrize("family", ["llama", "gpt2", "laguna", "qwen3_5_moe"])
def test_a_blocks_attention_and_mlp_add_up_to_what_it_does_to_the_stream(family):
    model, ids = tiny_model(family), random_ids(40)
    stream, wanted = reference(model, ids), [3, 20, 39]
    attention, mlp = (
        lp.ActivationRecorder(model, TOKENIZER, [1, 3], site=site, chunk_size=8).capture(
            ids, wanted
        )
        for site in ("attention", "mlp")
    )
    for n in (1, 3):
        assert_close(attention[n] + mlp[n], (stream[n] - stream[n - 1])[wanted], 1e-4)
        assert not torch.allclose(attention[n], mlp[n])


def test_a_store_knows_how_it_was_made_and_resumes_only_so(tmp_path):
    model, mlp = tiny_model(), {"site": "mlp", "layers": [2]}
    seen = []
    with model.model.layers[1].mlp.register_forward_hook(lambda *call: seen.append(call[2][0])):
        prompt, reply = next(iter(spelled_turns(RUNS[0])))
        model(torch.tensor([prompt + reply]))
    record(RUNS[:1], tmp_path, model, recorder=mlp)
    store = lp.ActivationStore.open(tmp_path)
    assert (store.site, store.is_pooled, store.logprobs("one")) == ("mlp", False, None)
    assert_close(store.rows("one", 2)[store.steps("one") == 0], seen[0][len(prompt) :: 5].detach())
    for change, options in (
        ("site", {"recorder": {"layers": [2]}}),
        ("pool", {"recorder": mlp, "pool": "step"}),
        ("logprobs", {"recorder": mlp, "logprobs": True}),
    ):
        with pytest.raises(ValueError, match=f"{change} is"):
            record(RUNS, tmp_path, model, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recorder": {"site": "head"}}, "site must be one of"),
        ({"recorder": {"site": "mlp"}}, r"from 1 \(the first mlp"),
        ({"pool": "run"}, 'pool must be "step"'),
        ({"pool": "step", "stride": 5}, "takes every token"),
        ({"logprobs": True, "model": tiny_model().model}, "LM head"),
    ],
)
def test_what_cannot_be_recorded_is_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        record(RUNS, tmp_path, **options)


def test_rows_from_elsewhere_may_bring_their_kinds_and_site(tmp_path):
    store, rows = lp.ActivationStore.create(tmp_path, site="attention"), {1: np.eye(2)}
    store.add("told", rows, steps=[0, 0], kinds=["content", "action"])
    store.add("untold", rows, steps=[0, 0])
    assert store.kinds("told").tolist() == ["content", "action"]
    assert (store.kinds("untold"), store.site) == (None, "attention")
    for kinds in (["content"], ["content", "thought"]):
        with pytest.raises(ValueError, match="'bad'"):
            store.add("bad", rows, steps=[0, 0], kinds=kinds)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (BloomForCausalLM(BloomConfig(**SHAPE)), "adds the residual stream"),
        (OPTForCausalLM(OPTConfig(**SHAPE, ffn_dim=48)), "no single mlp"),
    ],
)
def test_a_block_without_such_a_site_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        lp.ActivationRecorder(model, TOKENIZER, [1], site="mlp")
