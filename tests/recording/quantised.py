"""Quantised models give the rows of a plain pass, and keep one fingerprint."""

import numpy as np
import pytest
import torch
import transformers as tf

import latentprog as lp
from latentprog.recording import ResidualStream
from tests.recording.tiny import random_ids, reference, tiny_model, tiny_run, tiny_tokenizer


def load(folder, config=None):
    options = {"quantization_config": config} if config else {}
    return tf.AutoModelForCausalLM.from_pretrained(
        folder, dtype="bfloat16", device_map="cpu", **options
    )


def fp8(folder):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    if not (packed := folder / "fp8").exists():
        model = load(folder)
        groups = {"all": quantization.preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])}
        config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
        quantization.apply_quantization_config(model, config)
        for linear in (module for module in model.modules() if hasattr(module, "weight_scale")):
            linear.weight_scale.data.copy_(linear.weight.abs().amax(1, keepdim=True) / 448)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(packed)
        compressor.update_config(packed)
    return lp.recording.load_model(packed, dtype=torch.bfloat16)


def torchao(folder):
    from torchao.quantization import Int8WeightOnlyConfig

    return load(folder, tf.TorchAoConfig(Int8WeightOnlyConfig()))


def four_bits(folder):
    return load(folder, tf.BitsAndBytesConfig(load_in_4bit=True))


def eight_bits(folder):
    return load(folder, tf.BitsAndBytesConfig(load_in_8bit=True))


@pytest.mark.parametrize("quantised", [fp8, torchao, four_bits, eight_bits])
def test_a_quantised_model(quantised, tmp_path):
    for seed in (0, 1):
        model = tiny_model(seed=seed, hidden_size=128, intermediate_size=256, head_dim=32)
        model.bfloat16().save_pretrained(tmp_path / str(seed))
    used, ids, positions = quantised(tmp_path / "0"), random_ids(1500), [5, 700, 1400]
    expected = reference(used, ids)[4, positions].float()

    recorder = lp.ActivationRecorder(quantised(tmp_path / "0"), tiny_tokenizer(), [4])
    rows = recorder.capture(ids, positions)[4].float()
    assert (rows - expected).norm() <= (0 if quantised is eight_bits else 5e-3) * expected.norm()

    store = recorder.record([tiny_run()], tmp_path / "store", progress=False)
    assert store.model_fingerprint == ResidualStream(used).fingerprint
    x = lp.probes.Rows.from_store(store, 4)
    probe = lp.LinearProbe().fit(x, np.arange(x.count) % 2)
    lp.Monitor(quantised(tmp_path / "0"), probe)
    with pytest.raises(ValueError, match="another model"):
        lp.Monitor(quantised(tmp_path / "1"), probe)
