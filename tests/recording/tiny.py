"""Tiny random models from the real config classes, a byte tokenizer, and a plain-hook oracle."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from latentprog.trajectories import Message, ToolCall, Trajectory

N_BLOCKS, WIDTH, WINDOW = 4, 32, 8
SHAPE = {
    "vocab_size": 400,
    "hidden_size": WIDTH,
    "num_hidden_layers": N_BLOCKS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}
DENSE = SHAPE | {"intermediate_size": 48}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": N_BLOCKS}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
QWEN = SHAPE | EXPERTS | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32}
QWEN["layer_types"] = ["linear_attention", "linear_attention", "full_attention", "linear_attention"]
# Ministral 3 scales queries by absolute position, here in steps of 16 tokens.
MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0}
MINISTRAL_ROPE |= {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.5}

FAMILIES = {
    "llama": lambda **extra: tf.LlamaForCausalLM(tf.LlamaConfig(**DENSE | extra)),
    "gpt2": lambda: tf.GPT2LMHeadModel(
        tf.GPT2Config(vocab_size=400, n_embd=WIDTH, n_layer=N_BLOCKS, n_head=4, n_positions=2048)
    ),
    "granite": lambda: tf.GraniteForCausalLM(tf.GraniteConfig(**DENSE, embedding_multiplier=12.0)),
    "laguna": lambda: tf.LagunaForCausalLM(tf.LagunaConfig(**DENSE, **EXPERTS, **SLIDING)),
    "qwen3_5_moe": lambda: tf.Qwen3_5MoeForConditionalGeneration(
        tf.Qwen3_5MoeConfig(
            text_config=QWEN,
            vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
        )
    ),
    "gemma3": lambda: tf.Gemma3ForConditionalGeneration(
        tf.Gemma3Config(text_config=DENSE | SLIDING, vision_config=VISION, mm_tokens_per_image=4)
    ),
    "gemma4": lambda: tf.Gemma4UnifiedForConditionalGeneration(
        tf.Gemma4UnifiedConfig(text_config=DENSE | SLIDING | {"global_head_dim": 16})
    ),
    "mistral3": lambda: tf.Mistral3ForConditionalGeneration(
        tf.Mistral3Config(
            text_config=DENSE | {"model_type": "ministral3", "rope_parameters": MINISTRAL_ROPE},
            vision_config=VISION | {"model_type": "pixtral"},
        )
    ),
}

# ChatML with reasoning and tool calls. With `forget`, only the turn being written has reasoning.
TEMPLATE = """\
{%- for m in messages %}<|start|>{{ m.role }}
{% if m.reasoning_content and (not forget or loop.last) %}<think>{{ m.reasoning_content }}</think>\
{% endif %}{{ m.content | trim }}\
{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|end|>
{% endfor %}{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""


def tiny_model(family="llama", seed=0, **config):
    torch.manual_seed(seed)
    return FAMILIES[family](**config).eval()


def tiny_tokenizer(template=TEMPLATE, text="def solve(x):\n\n\n    return the fix of a test"):
    """A byte-level BPE with a few merges, so that it can spell anything."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|start|>", "<|end|>"],
        show_progress=False,
    )
    backend.train_from_iterator([text], trainer)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=template
    )


def tiny_run(id="run", task_id="task", n_steps=3, reasoning=False, calls=False):
    messages = [Message("system", "You fix code."), Message("user", f"Repair {task_id}. " * 6)]
    for step in range(n_steps):
        call = ToolCall("bash", {"command": f"pytest -k {step}"}, id=f"call{step}")
        messages += [
            Message(
                "assistant",
                f"{id} tries fix {step}: return x + {step}",
                reasoning=f"Perhaps line {step} is wrong." if reasoning else None,
                tool_calls=(call,) if calls else (),
            ),
            Message("tool" if calls else "user", f"{step} tests failed"),
        ]
    return Trajectory(id, task_id=task_id, messages=messages)


def reference(model, ids):
    """Every layer's states, [layer, token, d], from plain hooks on one whole forward pass."""
    inner = model.transformer.h if hasattr(model, "transformer") else None
    blocks = inner or getattr(model.model, "language_model", model.model).layers
    states = []
    handles = [blocks[0].register_forward_pre_hook(lambda _, args: states.append(args[0][0]))]
    handles += [b.register_forward_hook(lambda _, __, out: states.append(out[0])) for b in blocks]
    with torch.no_grad():
        model(input_ids=torch.as_tensor(ids).long()[None])
    for handle in handles:
        handle.remove()
    return torch.stack(states)


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def random_ids(length, seed=0):
    return torch.randint(20, 250, (length,), generator=torch.Generator().manual_seed(seed))


def count_tokens(model):
    """A list that grows by the number of tokens in each of the model's forward passes."""
    counts, embed = [], model.get_input_embeddings()
    forward = embed.forward  # A hook would make a resume examine the model more closely.
    embed.forward = lambda ids: (counts.append(ids.numel()), forward(ids))[1]
    return counts
