"""One folder holds one computation, whatever changed and whichever stage resumes it."""

import copy
import dataclasses
import json
import os
import random
import shutil
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers.normalizers import Lowercase

import latentprog as lp
from latentprog.agents import LocalModel, Rewrite, Shell, generate_runs
from latentprog.probes import Rows
from latentprog.recording import ResidualStream
from latentprog.recording.fingerprints import LANES, ROWS
from latentprog.recording.origin import Origin
from tests.equivalence.samples import program_lines, write_lines
from tests.recording.tiny import (
    DENSE,
    FAMILIES,
    TEMPLATE,
    WIDTH,
    assert_close,
    random_ids,
    reference,
    tiny_model,
    tiny_run,
    tiny_tokenizer,
)

TOKENIZER = tiny_tokenizer()
TASK = lp.data.repair_tasks()[0]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def fingerprint(model):
    return ResidualStream(model).fingerprint


def record(model, path, ids="ab", tokenizer=TOKENIZER, **options):
    recorder = lp.ActivationRecorder(model, tokenizer, [2, 4], **options)
    return recorder.record([tiny_run(id) for id in ids], path, progress=False)


def generate(model, path, ids="ab", tokenizer=TOKENIZER, task=TASK, **options):
    agent = LocalModel(model, tokenizer, max_new_tokens=8, reply_prefix="```\n")
    options = {"actions": Rewrite(), "max_steps": 1, "progress": False} | options
    return generate_runs(agent, [task], path, n_rollouts=len(ids), **options)


def embed(model, path, ids="ab"):
    lines = write_lines(path.with_suffix(".jsonl"), program_lines(tasks=len(ids)))
    recorder = lp.ActivationRecorder(model, TOKENIZER)
    return recorder.embed(lp.ProgramCorpus.load(lines), path, progress=False)


def new_model():
    return tiny_model(vocab_size=len(TOKENIZER))


def as_release_0_2(path):
    """Take from a folder all that release 0.2 did not store."""
    (path / "origin.json").unlink(missing_ok=True)
    for file in path.glob("*.json"):
        stored = json.loads(file.read_text())
        stored["settings"]["model_fingerprint"] = stored["settings"]["model_fingerprint"][:16]
        file.write_text(json.dumps(stored))
    for file in path.glob("*.jsonl.gz"):
        runs = lp.TrajectoryDataset.load(file)
        settings = runs[0].metadata["generation"]
        for name in ("origin", "chat_template", "end_ids", "workspace"):
            del settings[name]
        settings["model_fingerprint"] = settings["model_fingerprint"][:16]
        runs.save(file)


def edited(change):
    @contextmanager
    def apply(model):
        with torch.no_grad():
            change(model.model)
        yield

    return apply


def swap_blocks(decoder):
    for one, other in zip(*(decoder.layers[n].parameters() for n in (0, 2)), strict=True):
        one.data, other.data = other.data, one.data


def hooked(hook):
    return lambda model: ResidualStream(model).hooks({1: hook})


CHANGES = {
    "a neuron": edited(lambda d: d.layers[1].mlp.down_proj.weight.data[:, 7].mul_(200)),
    "swapped blocks": edited(swap_blocks),
    "an activation": edited(lambda d: setattr(d.layers[1].mlp, "act_fn", torch.nn.Tanh())),
    "a norm's epsilon": edited(
        lambda d: setattr(d.layers[0].input_layernorm, "variance_epsilon", 1)
    ),
    "attention's scale": edited(lambda d: setattr(d.layers[2].self_attn, "scaling", 9.0)),
    "steering": lambda model: lp.steer(model, np.ones(WIDTH), 2.0, layer=1),
    "ablation": lambda model: lp.ablate(model, np.eye(WIDTH)[:20], layer=1),
    "a hook": hooked(lambda hidden: hidden + 2),
}


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("stage", [record, generate, embed])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_no_stage_resumes_after_a_change(change, stage, is_old, tmp_path):
    model, path = new_model(), tmp_path / "out"
    stage(model, path, "a")
    if is_old:
        as_release_0_2(path)
    before = sorted(path.rglob("*.*"))
    with change(model), pytest.raises(ValueError, match="another folder"):
        stage(model, path)
    assert sorted(path.rglob("*.*")) == before

    # The same weights under another name, and watched, are the same model.
    same = new_model()
    same.name_or_path = "elsewhere"
    with hooked(lambda hidden: None)(same):
        stage(same, path)


@pytest.mark.parametrize("stage", [record, generate])
def test_an_edited_model_resumes_only_under_the_same_edit(stage, tmp_path):
    model = new_model()

    def steer(strength=1e-3, positions=slice(20, None)):
        return lp.steer(model, np.ones(WIDTH), strength, layer=1, positions=positions)

    with steer():
        stage(model, tmp_path, "a")
    for other in (nullcontext(), steer(2e-3), steer(positions=slice(21, None))):
        with pytest.raises(ValueError, match="the edits that are on"), other:
            stage(model, tmp_path)
    with steer():
        assert len(stage(model, tmp_path)) == 2


def test_a_hook_that_spares_short_texts_is_found_in_a_stored_run(tmp_path):
    model = new_model()
    record(model, tmp_path, "a")
    late = hooked(lambda hidden: hidden + (torch.arange(hidden.shape[1]) > 50)[:, None])
    with late(model), pytest.raises(ValueError, match="run 'a' now come out"):
        record(model, tmp_path)


def test_a_hook_that_acts_only_while_an_agent_writes_is_found_in_a_stored_run(tmp_path):
    agent = LocalModel(new_model(), TOKENIZER, max_new_tokens=8)
    options = {"actions": Rewrite(), "max_steps": 1, "progress": False}

    def steered(strength):
        with hooked(lambda hidden: hidden + strength * bool(agent.writing))(agent.model):
            generate_runs(agent, [TASK], tmp_path, **options)

    steered(2)
    steered(2)
    for again in (lambda: steered(-2), lambda: generate_runs(agent, [TASK], tmp_path, **options)):
        with pytest.raises(ValueError, match="no longer writes them"):
            again()


def test_other_blocks_and_another_normaliser_are_refused(tmp_path):
    model, lower = new_model(), tiny_tokenizer()
    lower.backend_tokenizer.normalizer = Lowercase()
    record(model, tmp_path, "a")
    with pytest.raises(ValueError, match="model_fingerprint"):
        record(model, tmp_path, "b", blocks=[block.mlp for block in model.model.layers])
    with pytest.raises(ValueError, match="tokenizer gives other ids"):
        record(model, tmp_path, "b", lower)
    assert len(record(model, tmp_path, "b", blocks="model.layers")) == 2


def test_an_old_store_that_cannot_be_checked_says_so(tmp_path, caplog):
    record(new_model(), tmp_path, "a")
    as_release_0_2(tmp_path)
    record(new_model(), tmp_path, "b")
    assert "none of its runs was given" in caplog.text
    assert not (tmp_path / "origin.json").exists()
    record(new_model(), tmp_path, "ab")
    assert Origin.load(tmp_path).model_fingerprint == fingerprint(new_model())


@pytest.mark.parametrize("is_old", [False, True])
def test_a_store_keeps_its_date(is_old, tmp_path):
    dated = tiny_tokenizer("It is {{ strftime_now('%Y') }}.\n" + TEMPLATE)
    then = tiny_tokenizer("It is 2001.\n" + TEMPLATE)
    model, path = new_model(), tmp_path / "store"
    expected = record(model, tmp_path / "expected", "ab", then)
    # A store that was begun in 2001.
    record(model, path, "a", dated)
    shutil.copytree(expected.path / "rows", path / "rows", dirs_exist_ok=True)
    lp.ActivationStore.open(path).remove("b")
    origin = json.loads((path / "origin.json").read_text())
    (path / "origin.json").write_text(json.dumps(origin | {"date": "2001-09-09T12:00:00"}))
    if is_old:
        as_release_0_2(path)
        os.utime(path / "store.json", (10**9, 10**9))
    assert_close(record(model, path, "ab", dated).rows("b", 4), expected.rows("b", 4))


@pytest.mark.parametrize("is_old", [False, True])
def test_generation_follows_the_head_the_template_and_what_the_agent_is_shown(is_old, tmp_path):
    model, other_head = new_model(), new_model()
    torch.nn.init.normal_(other_head.lm_head.weight)
    regraded = dataclasses.replace(TASK, test_command="echo other")
    for name, actions in (("rewrite", Rewrite()), ("shell", Shell(instance_template="{{task}}"))):
        generate(model, tmp_path / name, "a", actions=actions)
        if is_old:
            as_release_0_2(tmp_path / name)
    changes = [{"model": other_head}, {"tokenizer": tiny_tokenizer("Ahoy" + TEMPLATE)}]
    for change in (*changes, {"task": regraded}):
        with pytest.raises(ValueError, match="other settings"):
            generate(**{"model": model, "path": tmp_path / "rewrite"} | change)
    # An agent with a shell never sees the test command.
    generate(model, tmp_path / "shell", task=regraded, actions=actions)
    assert len(generate(model.bfloat16() if not is_old else model, tmp_path / "rewrite")) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_any_one_weight_changes_the_fingerprint(family):
    model, rng = tiny_model(family), random.Random(0)
    stream = ResidualStream(model)
    before = stream.fingerprint
    for weight in rng.sample(list(stream.decoder.parameters()), 12):
        flat, at = weight.data.view(-1), rng.randrange(weight.numel())
        kept = flat[at].clone()
        flat[at] = 1.02 * kept + 1e-6 * (kept == 0)
        assert stream.fingerprint != before
        flat[at] = kept
    assert stream.fingerprint == before


@pytest.mark.parametrize("is_widened", [False, True])
def test_rearranging_a_large_tensor_changes_the_fingerprint(is_widened):
    model = tiny_model(vocab_size=2 * ROWS * LANES // WIDTH + 99)
    model = model.bfloat16().float() if is_widened else model
    weight, rng = model.model.embed_tokens.weight, random.Random(0)
    kept, seen = weight.data, {fingerprint(model)}
    assert fingerprint(copy.deepcopy(model).bfloat16()) in seen
    variants = [-kept, 2 * kept, kept.flip(0), kept.flip(1), kept.roll(1, 0)]
    for _ in range(10):
        rows, swapped = rng.sample(range(len(kept)), 2), kept.clone()
        swapped[rows] = kept[rows[::-1]]
        variants.append(swapped)
    for weight.data in variants:
        seen.add(fingerprint(model)[17:])
    assert len(seen) == 1 + len(variants)


def test_an_origin_of_version_1_still_describes_its_model():
    stored = Origin.load(FIXTURES / "origin-v1")
    model = new_model()
    for number, weight in enumerate(model.parameters()):  # Whole numbers: the same everywhere.
        weight.data = ((torch.arange(weight.numel()) ** 2 + number) % 17 - 8).view_as(weight) / 64
    lp.ActivationRecorder(model, TOKENIZER)._origin([4]).check_continues(stored, "No")


def with_adapter(**config):
    import peft

    return peft.get_peft_model(
        new_model(), peft.get_peft_config({"task_type": "CAUSAL_LM"} | config)
    )


LORA = {"peft_type": "LORA", "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}


def test_an_adapter_counts_only_while_it_is_on(tmp_path):
    model, ids = with_adapter(**LORA).eval(), random_ids(20)
    rows = lp.ActivationRecorder(model, TOKENIZER, [4]).capture(ids)[4]
    assert_close(rows, reference(model.get_base_model(), ids)[4])
    record(model, tmp_path / "tuned", "a")
    record(new_model(), tmp_path / "base", "a")
    with model.disable_adapter():
        assert len(record(model, tmp_path / "base")) == 2
        with pytest.raises(ValueError, match="does not match"):
            record(model, tmp_path / "tuned")
    assert len(record(model, tmp_path / "tuned")) == 2
    model.get_base_model().model.layers[0].self_attn.q_proj.scaling["default"] *= 2
    with pytest.raises(ValueError, match="does not match"):
        record(model, tmp_path / "tuned")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 6}, "prompt tuning"),
        ({"peft_type": "PREFIX_TUNING", "num_virtual_tokens": 6}, "prefix tuning"),
        (LORA | {"alora_invocation_tokens": [25, 26]}, "activated LoRA"),
    ],
)
def test_an_adapter_that_our_passes_would_go_around_is_refused(config, cause, tmp_path):
    model = with_adapter(**config).eval()
    with pytest.raises(ValueError, match=cause):
        lp.ActivationRecorder(model, TOKENIZER).capture(random_ids(9))
    with pytest.raises(ValueError, match=cause):
        generate(model, tmp_path)


def test_a_wrapper_that_changes_the_input_is_refused():
    class Wrapper(torch.nn.Module):
        def __init__(self, shift):
            super().__init__()
            self.inner, self.shift = new_model(), shift
            self.get_decoder = self.inner.get_decoder

        def forward(self, ids):
            return self.inner(ids + self.shift)

    assert lp.ActivationRecorder(Wrapper(0), TOKENIZER).capture([1, 2])
    with pytest.raises(ValueError, match="other states"):
        lp.ActivationRecorder(Wrapper(1), TOKENIZER).capture([1, 2])


def test_blocks_that_run_twice_are_refused():
    config = transformers.AutoConfig.for_model("hrm_text", **DENSE | {"num_hidden_layers": 2})
    looped, shared = transformers.AutoModelForCausalLM.from_config(config), new_model()
    shared.model.layers[3] = shared.model.layers[1]
    for model, blocks in ((looped, "model.H_module.layers"), (shared, None)):
        with pytest.raises(ValueError, match=r"runs \d times in one pass"):
            lp.ActivationRecorder(model, TOKENIZER, [1], blocks=blocks).capture([5, 6])


def test_several_residual_streams_are_refused_by_name():
    per_layer = {"vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 8}
    config = transformers.Gemma3nTextConfig(
        **DENSE | per_layer, num_kv_shared_layers=0, activation_sparsity_pattern=[0.0] * 4
    )
    with pytest.raises(ValueError, match="several residual streams"):
        lp.ActivationRecorder(transformers.Gemma3nForCausalLM(config), TOKENIZER).capture([5, 6])


def test_a_probe_knows_the_store_that_it_was_fitted_on(tmp_path):
    model, other = new_model(), new_model()
    own = record(model, tmp_path / "own")
    with CHANGES["an activation"](other):
        foreign = record(other, tmp_path / "other")
    rows = Rows.from_store(own, 4)
    lp.LinearProbe().fit(rows, np.arange(rows.count) % 2).save(tmp_path / "probe")
    probe = lp.LinearProbe.load(tmp_path / "probe")
    assert len(probe.predict(rows)) == rows.count
    for store, layer in ((own, 2), (foreign, 4)):
        with pytest.raises(ValueError, match="The probe reads layer 4"):
            probe.predict(Rows.from_store(store, layer))
    assert "layers=(4,)" in repr(lp.steer(model, probe, 1.0))
    with pytest.raises(ValueError, match="another model"):
        lp.Monitor(other, probe)
    # One that release 0.2 saved knows only the first part of the fingerprint.
    lp.Monitor(model, probe.set_params(model_fingerprint=own.model_fingerprint[:16]))
