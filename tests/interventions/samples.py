"""Probes and batches for the tiny random models."""

import numpy as np
import torch

import latentprog as lp
from latentprog.agents import LocalModel
from tests.recording.tiny import WIDTH, random_ids, tiny_model, tiny_tokenizer

PAD = 1
GREEDY = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": PAD, "eos_token_id": None}


def training_rows(seed=0):
    """Features of very different scales, so that standardised units would show."""
    generator = np.random.default_rng(seed)
    return generator.normal(size=(200, WIDTH)) * generator.uniform(0.2, 3, WIDTH) + 0.1


def fitted_probe(layer=2, seed=0, targets=None, **settings):
    x = training_rows(seed)
    y = x[:, 0] > x[:, 1] if targets is None else x[:, :targets] > 0
    return lp.LinearProbe(0.1, layer=layer, **settings).fit(x, y)


def padded_batch(lengths=(7, 4, 2)):
    ids = torch.full((len(lengths), max(lengths)), PAD)
    for row, length in enumerate(lengths):
        ids[row, -length:] = random_ids(length, seed=row)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def recorded_scores(model, probe, ids):
    rows = lp.ActivationRecorder(model, layers=[probe.layer]).capture(ids)[probe.layer]
    return probe.decision_function(rows)


def local_model(**options):
    tokenizer = tiny_tokenizer()
    model = tiny_model(vocab_size=len(tokenizer))
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return LocalModel(model, tokenizer, **{"max_new_tokens": 6} | options)


def attachments(model):
    """All that an intervention could leave behind."""
    hooks = [(list(m._forward_hooks), list(m._forward_pre_hooks)) for m in model.modules()]
    weights = [weight.detach().numpy().tobytes() for weight in model.parameters()]
    return hooks, weights, "generate" in vars(model), model.training
