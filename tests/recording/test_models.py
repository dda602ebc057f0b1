import copy
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn

from latentprog import ActivationRecorder
from latentprog.recording import ResidualStream, load_model
from tests.recording.tiny import (
    FAMILIES,
    N_BLOCKS,
    assert_close,
    random_ids,
    reference,
    tiny_model,
    tiny_run,
    tiny_tokenizer,
)

ALL_LAYERS = range(N_BLOCKS + 1)


def captured(model, ids, **options):
    recorder = ActivationRecorder(model, layers=ALL_LAYERS, **options)
    return torch.stack(list(recorder.capture(ids).values()))


def state_of(model):
    modules = [
        (m.training, list(m._forward_hooks), list(m._forward_pre_hooks)) for m in model.modules()
    ]
    return modules, model.config.to_dict(), torch.is_grad_enabled()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_gives_the_rows_and_fingerprint_of_the_object(family, tmp_path):
    model, ids = tiny_model(family), random_ids(20)
    model.save_pretrained(tmp_path)
    assert_close(captured(tmp_path, ids, device_map="cpu"), reference(model, ids))
    halved = ResidualStream(load_model(tmp_path, dtype=torch.bfloat16))
    assert halved.fingerprint == ResidualStream(model).fingerprint


def test_a_folder_brings_its_tokenizer_and_runs_in_float32_on_a_cpu(tmp_path):
    tiny_model().bfloat16().save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    recorder = ActivationRecorder(str(tmp_path / "model"), device_map="cpu")
    store = recorder.record([tiny_run()], tmp_path / "store", progress=False)
    assert (store.dtype, store.model) == (torch.float32, str(tmp_path / "model"))


def test_a_model_sharded_between_memory_and_disk(tmp_path):
    model, ids = tiny_model(), random_ids(30)
    model.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places |= {f"model.layers.{i}": "disk" if i % 2 else "cpu" for i in range(N_BLOCKS)}
    sharded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model",
        device_map=places | {"model.embed_tokens": "disk"},
        offload_folder=tmp_path / "offload",
    )
    assert_close(captured(sharded, ids, chunk_size=7), reference(model, ids))
    assert ResidualStream(sharded).fingerprint == ResidualStream(model).fingerprint


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_transformer_bridge_gives_the_same_rows(family):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model, ids = tiny_model(family), random_ids(30)
    bridge = build_bridge_from_module(
        copy.deepcopy(model), type(model).__name__, hf_config=model.config
    )
    for chunk_size in ("auto", 7):
        assert_close(captured(bridge, ids, chunk_size=chunk_size), reference(model, ids))
    assert ResidualStream(bridge).fingerprint == ResidualStream(model).fingerprint


def test_an_nnsight_model_gives_the_same_rows(tmp_path):
    model, ids = tiny_model(), random_ids(30)
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    # In a process of its own, since importing nnsight patches torch and every Python object.
    script = f"""
import nnsight, torch, transformers, latentprog as lp
tokenizer = transformers.AutoTokenizer.from_pretrained({str(tmp_path)!r})
wrapped = nnsight.TransformersModel({str(tmp_path)!r}, task="text-generation", tokenizer=tokenizer)
assert not wrapped.dispatched
recorder = lp.ActivationRecorder(wrapped, layers=range(5), chunk_size=7)
rows = torch.stack(list(recorder.capture({ids.tolist()}).values()))
assert recorder.tokenizer is wrapped.tokenizer
torch.save((rows, recorder.stream.fingerprint), {str(tmp_path / "rows.pt")!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    rows, fingerprint = torch.load(tmp_path / "rows.pt")
    assert_close(rows, reference(model, ids))
    assert fingerprint == ResidualStream(model).fingerprint


def test_the_fingerprint_sees_other_weights_and_a_tuned_projection():
    model = tiny_model()
    before = ResidualStream(model).fingerprint
    assert ResidualStream(tiny_model(seed=1)).fingerprint != before
    model.model.layers[2].self_attn.v_proj.weight.data += 0.01
    assert ResidualStream(model).fingerprint != before


@pytest.mark.parametrize("interruption", [None, RuntimeError, KeyboardInterrupt])
def test_the_model_is_left_as_it_was(interruption):
    model, ids = tiny_model("gpt2"), random_ids(20)
    expected = reference(model, ids)
    model.train()
    model.transformer.h[3].eval()

    def users_hook(*_):
        if interruption:
            raise interruption

    model.transformer.h[1].register_forward_hook(users_hook)
    before = state_of(model)
    if interruption:
        with pytest.raises(interruption):
            captured(model, ids)
    else:
        assert_close(captured(model, ids), expected)  # so dropout was off
    assert state_of(model) == before


def test_hooks_nest_and_replace_the_state_during_generation():
    model, ids = tiny_model(), random_ids(5)[None]
    stream, seen = ResidualStream(model), []
    plain = model.generate(ids, max_new_tokens=3, do_sample=False)
    with (
        stream.hooks({0: lambda hidden: hidden + 1, 2: torch.ones_like}),
        stream.hooks({2: seen.append}),
    ):
        changed = model.generate(ids, max_new_tokens=3, do_sample=False)
    assert [hidden.shape[1] for hidden in seen] == [5, 1, 1]
    assert all((hidden == 1).all() for hidden in seen)
    assert not torch.equal(changed, plain)
    assert torch.equal(model.generate(ids, max_new_tokens=3, do_sample=False), plain)


def test_each_pass_shows_its_inputs_by_name():
    model, seen = tiny_model("gpt2"), []  # GPT-2 passes the ids by position
    with ResidualStream(model).inputs(seen.append):
        model.generate(random_ids(5)[None], max_new_tokens=2, do_sample=False)
    model(random_ids(5)[None])
    assert [inputs["input_ids"].shape[1] for inputs in seen] == [5, 1]


class TupleBlock(nn.Linear):
    def forward(self, hidden_states):
        return hidden_states.cumsum(1) + super().forward(hidden_states), None


class Unknown(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, 8)
        self.tower = nn.ModuleList(TupleBlock(8, 8) for _ in range(2))

    def forward(self, ids):
        hidden = self.table(ids)
        for block in self.tower:
            hidden, _ = block(hidden_states=hidden)
        return hidden


def test_an_unknown_architecture_needs_its_blocks_named():
    model, ids = Unknown(), random_ids(9)
    with pytest.raises(ValueError, match="blocks="):
        ActivationRecorder(model)
    with pytest.raises(ValueError, match="tower"):
        ActivationRecorder(model, blocks="towers")
    for blocks in ("tower", list(model.tower)):
        rows = ActivationRecorder(model, layers=[0, 2], blocks=blocks).capture(ids)
        assert_close(rows[0], model.table(ids))
        assert_close(rows[2], model(ids[None])[0])


@pytest.mark.parametrize("layers", [[N_BLOCKS + 1], [-1], [], [1.5], "all"])
def test_a_layer_out_of_range_is_refused(layers):
    with pytest.raises(ValueError, match=f"out of range.* to {N_BLOCKS}"):
        ActivationRecorder(tiny_model(), layers=layers)


def test_the_default_layers_are_the_papers():
    rows = ActivationRecorder(tiny_model(num_hidden_layers=40)).capture([1, 2])
    assert list(rows) == [1, 11, 21, 31, 40]


def test_what_is_no_causal_model_is_refused():
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    with pytest.raises(ValueError):
        ActivationRecorder(transformers.BertModel(config), blocks="encoder.layer")
    with pytest.raises(TypeError, match="not dict"):
        ActivationRecorder({})
    with pytest.raises(ValueError, match="given by name"):
        ActivationRecorder(tiny_model(), dtype=torch.bfloat16)
