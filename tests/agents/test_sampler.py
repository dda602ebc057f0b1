import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from latentprog.agents.sampler import RunCache, Sampler
from latentprog.recording import ResidualStream
from tests.recording.tiny import FAMILIES, count_tokens, random_ids, tiny_model


def sample(sampler, prompt, length, context=None, seed=0):
    context = context or RunCache("run")
    return sampler.sample(context, prompt, random.Random(seed), lambda ids: len(ids) == length)


def together(sampler, work, jobs):
    """Run jobs in threads, holding the sampler until all have asked, so that they share a batch."""
    gate = threading.Event()
    sampler._thread.submit(int).result()  # An earlier batch would take requests past the gate.
    sampler._thread.submit(gate.wait)
    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = [pool.submit(work, job) for job in jobs]
        while sampler._waiting.qsize() < len(jobs) and not any(f.done() for f in futures):
            gate.wait(0.001)
        gate.set()
        return [future.result() for future in futures]


@torch.no_grad()
def assert_greedy(model, prompt, reply):
    """The oracle is one plain forward pass, with no cache and no batch."""
    logits = model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    assert torch.allclose(logits[range(len(reply)), reply], logits.amax(-1), atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_cached_replies_are_those_of_a_plain_forward_pass(family, monkeypatch):
    monkeypatch.setattr("latentprog.agents.sampler.PREFILL_CHUNK", 13)
    model = tiny_model(family)
    sampler = Sampler(model, 0, None, 1)

    def converse(seed):
        context, turns = RunCache(str(seed)), []
        prompt = random_ids(1 + 9 * seed, seed).tolist()
        for step in range(3):
            reply = sample(sampler, prompt, 4 + seed, context)
            turns.append((prompt, reply))
            # After the second reply, history is rewritten.
            prompt = (prompt + reply)[: -3 if step else None] + random_ids(5, step).tolist()
        return turns

    for turns in together(sampler, converse, range(4)):
        for prompt, reply in turns:
            assert_greedy(model, prompt, reply)
    assert sampler.can_batch == (family != "qwen3_5_moe")
    assert model.config.get_text_config()._attn_implementation == "sdpa"


def test_no_token_is_read_twice():
    model = tiny_model()
    counts = count_tokens(model)
    sampler, context, ids = Sampler(model, 1, None, 1), RunCache("run"), []
    for step in range(3):
        ids += random_ids(10, step).tolist()
        ids += sample(sampler, list(ids), 5, context)
    assert sum(counts) == len(ids) - 1


def test_a_seed_gives_the_same_reply_alone_and_in_a_batch():
    model = tiny_model()
    counts = count_tokens(model)
    sampler = Sampler(model, 1, None, 1)

    def reply(seed):
        return sample(sampler, [5, 6, 7], 12, seed=seed)

    batched = together(sampler, reply, range(5))
    assert counts == [2] * 5 + [5] * 12
    assert batched == [reply(seed) for seed in range(5)]
    assert len(set(map(tuple, batched))) == 5


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1, None, 1, [0, 0.1, 0.6, 0.3]),
        (0.5, None, 1, [0, 1 / 46, 36 / 46, 9 / 46]),
        (1, 2, 1, [0, 0, 2 / 3, 1 / 3]),
        (1, None, 0.5, [0, 0, 1, 0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(temperature, top_k, top_p, expected):
    sampler = Sampler(tiny_model(), temperature, top_k, top_p)
    logits = torch.tensor([0, 0.1, 0.6, 0.3]).log().expand(1000, 4)
    counts = Counter(sampler._choose(logits, [i / 1000 for i in range(1000)]))
    assert [counts[token] / 1000 for token in range(4)] == pytest.approx(expected, abs=0.002)
    assert all(expected[token] for token in counts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logprobs_and_entropies_are_the_models_own_whatever_the_sampling(dtype):
    model = tiny_model().to(dtype)
    ruled_out = torch.arange(300, 400)
    model.lm_head.register_forward_hook(
        lambda _, __, out: out.index_fill(-1, ruled_out, -torch.inf)
    )
    sampler = Sampler(model, 0.5, 5, 0.9)

    def converse(seed):
        context, prompt = RunCache(str(seed)), random_ids(5 + seed, seed).tolist()
        prompt += sample(sampler, list(prompt), 3, context, seed)
        return context, prompt, sample(sampler, prompt, 6, context, seed)

    for context, prompt, reply in together(sampler, converse, range(3)):
        logits = model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        plain = torch.distributions.Categorical(logits=logits.detach().double())
        tolerance = 1e-4 if dtype == torch.float32 else 0.05
        logprobs = plain.log_prob(torch.tensor(reply)).tolist()
        assert context.logprobs == pytest.approx(logprobs, abs=tolerance)
        assert context.entropies == pytest.approx(plain.entropy().tolist(), abs=tolerance)


def test_hooks_steer_sampling_and_know_each_rows_run():
    model = tiny_model()
    sampler, seen = Sampler(model, 0, None, 1), set()
    prompt = random_ids(9).tolist()

    def push(hidden):
        seen.add((frozenset(sampler.writing), sampler.written, *hidden.shape[:2]))
        return hidden + torch.linspace(-3, 3, hidden.shape[-1])

    plain = sample(sampler, prompt, 6)
    with ResidualStream(model).hooks({2: push}):
        replies = together(sampler, lambda name: sample(sampler, prompt, 6, RunCache(name)), "ab")
        assert seen == {
            (frozenset(), (), 1, 8),
            *((frozenset("ab"), (n, n), 2, 1) for n in range(6)),
        }
        assert_greedy(model, prompt, replies[0])
    assert replies[0] != plain


def test_an_error_reaches_the_caller_and_leaves_the_sampler_usable():
    model = tiny_model()
    sampler, context = Sampler(model, 0, None, 1), RunCache("run")
    with (
        ResidualStream(model).hooks({2: lambda hidden: hidden * torch.nan}),
        pytest.raises(FloatingPointError, match="not finite"),
    ):
        sample(sampler, [5, 6, 7], 3, context)
    assert_greedy(model, [5, 6, 7], sample(sampler, [5, 6, 7], 3, context))
