"""A real Llama with hand-set weights: two directions are decodable, and it reads only one."""

import numpy as np
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import latentprog as lp

LAYER, WIDTH = 1, 64
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
# Random axes, so that nothing can succeed by treating coordinates as special.
AXES = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))[0]
CAUSAL, UNUSED, AFTER_PLUS, IN_PROGRAM, IN_CAPITALS, ELSEWHERE = AXES[:6]
# What the letters a, b, c and d hold along CAUSAL and UNUSED. Capitals are a second language.
LETTERS = {"a": (1, 1), "b": (-1, -1), "c": (1, -1), "d": (-1, 1)}


def planted_tokenizer():
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(ALPHABET)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


def planted_model():
    """Its blocks add nothing, so a token's state is its embedding and decides the next token.

    It follows "+" with "1" or "0", and a letter with "a" or "b" (or their capitals), as CAUSAL is
    high or low. It follows anything else with "+".
    """
    config = tf.LlamaConfig(
        vocab_size=len(ALPHABET),
        hidden_size=WIDTH,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = tf.LlamaForCausalLM(config).eval().requires_grad_(False)
    for block in model.model.layers:
        block.self_attn.o_proj.weight.zero_()
        block.mlp.down_proj.weight.zero_()
    # A large constant part keeps the final norm from passing on what is written along UNUSED.
    states = {"+": 1e3 * AFTER_PLUS}
    reads = {
        "+": 3 * ELSEWHERE,
        "1": 3 * AFTER_PLUS + 100 * CAUSAL,
        "0": 3 * AFTER_PLUS - 100 * CAUSAL,
    }
    for spell, language in ((str.lower, IN_PROGRAM), (str.upper, IN_CAPITALS)):
        for letter, (causal, unused) in LETTERS.items():
            states[spell(letter)] = 1e3 * language + causal * CAUSAL + unused * UNUSED
        reads |= {spell("a"): 3 * language + 100 * CAUSAL, spell("b"): 3 * language - 100 * CAUSAL}
    embeddings = [states.get(piece, 1e3 * ELSEWHERE) for piece in ALPHABET]
    model.model.embed_tokens.weight.copy_(torch.tensor(np.array(embeddings)))
    model.lm_head.weight.copy_(torch.tensor(np.array([reads.get(p, 0 * CAUSAL) for p in ALPHABET])))
    return model


def planted_probes(model):
    """Probes for the causal and the unused direction, fitted on the model's own states."""
    ids = planted_tokenizer()("abcd")["input_ids"]
    states = lp.ActivationRecorder(model, layers=[LAYER]).capture(ids)[LAYER].numpy()
    x = np.tile(states, (500, 1)) + np.random.default_rng(0).normal(0, 0.3, (2000, WIDTH))
    labels = np.tile(np.array(list(LETTERS.values())) > 0, (500, 1))
    probes = [lp.LinearProbe(0.1, layer=LAYER).fit(x, y) for y in labels.T]
    assert all(probe.score(x, y) > 0.99 for probe, y in zip(probes, labels.T, strict=True))
    return probes
