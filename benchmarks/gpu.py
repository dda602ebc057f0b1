"""The GPU tests and timings. Nothing is downloaded: models and rows are random, at real size.

    python benchmarks/gpu.py [tests] [sweep] [dense] [moe]

With no part named, all four run. They are sized for an 80 GB card, and the sweep needs 35 GB under
$TMPDIR. `--device sim --small` checks the script itself on the stand-in device.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

os.environ["SCIPY_ARRAY_API"] = "1"  # scikit-learn's solver on a GPU needs it, before any import

import numpy as np
import torch
import transformers
from sklearn import config_context
from sklearn.linear_model import LogisticRegression
from timing import print_machine, timed

import latentprog as lp
from latentprog.trajectories import RecordedTokens
from latentprog.trajectories.tokens import StepTokens

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))
STEPS, L2 = 50, 1e-3


def run_tests(device, small):
    command = [sys.executable, "-m", "pytest", "-q", "tests/accelerator/stages.py"]
    return subprocess.run(command, cwd=ROOT, env=os.environ | {"TEST_DEVICE": device}).returncode


def simulated_study(path, device, n_runs, width, rows_a_step):
    """A store of one bfloat16 layer with a power-law spectrum, and runs with four properties."""
    torch.manual_seed(0)
    rng, store, runs = np.random.default_rng(0), lp.ActivationStore.create(path), []
    rotation = torch.linalg.qr(torch.randn(width, width)).Q
    mixing = (torch.arange(1, width + 1)[:, None] ** -0.6 * rotation).to(device)
    steps = np.repeat(np.arange(STEPS), rows_a_step)
    for number in range(n_runs):
        labels = np.arange(STEPS) >= rng.integers(1, 2 * STEPS, (4, 1))
        latent = torch.randn(len(steps), width, device=device)
        latent[:, 8:12] += torch.tensor(labels.T[steps], dtype=torch.float32, device=device)
        store.add(f"r{number}", {1: (latent @ mixing + 1).bfloat16()}, steps=steps)
        named = dict(zip("abcd", labels, strict=True))
        runs.append(lp.Trajectory.from_labels(f"r{number}", task_id=number // 10, labels=named))
    return store, runs


def sweep(device, small):
    shape, k_max = ((100, 32, 1), 2) if small else ((3000, 2048, 50), 15)
    with tempfile.TemporaryDirectory() as folder:
        store, runs = simulated_study(folder, device, *shape)
        size = f"{shape[0] * STEPS * shape[2]:,} × {shape[1]:,}"
        study = lp.HorizonSweep(k_max, baselines=False, device=device)
        seconds, _ = timed(lambda: study.run(store, runs, progress=False))
        print(f"A sweep of {size}, four properties, {k_max=}: {seconds:.1f} s a layer")

        # scikit-learn holds the rows in float32, and more than once, so it gets a fifth of them.
        runs = runs[: len(runs) // 5]
        x = torch.cat([store.rows(run.id, 1) for run in runs]).to(device)
    steps = np.repeat(np.arange(STEPS), shape[2])
    targets = [
        (name, np.minimum(steps + k, STEPS - 1)) for name in "abcd" for k in range(3 * k_max)
    ]
    y = np.stack([np.concatenate([run.labels(n)[at] for run in runs]) for n, at in targets], axis=1)
    ours, probe = timed(lambda: lp.LinearProbe(L2, device=device).fit(x, y, progress=False))

    # The array API knows no stand-in device.
    x, first = (
        t.to("cpu" if device == "sim" else device).float() for t in (x, torch.tensor(y[:, 0]))
    )
    mean, std = x.mean(0), x.std(0, correction=0)
    x.sub_(mean).div_(std)

    def objective(w, b):
        loss = torch.nn.functional.binary_cross_entropy_with_logits(x @ w + b, first)
        return float(loss + L2 / 2 * w @ w)

    coef = torch.tensor(probe.coef_[0]).to(x)
    best = objective(coef * std, coef @ mean + probe.intercept_[0])
    for tol in (1e-3, 1e-4, 1e-5):  # the loosest at which it reaches our optimum
        peer = LogisticRegression(C=1 / (L2 * len(x)), tol=tol, max_iter=1000)
        with config_context(array_api_dispatch=True), warnings.catch_warnings(action="ignore"):
            theirs, _ = timed(lambda peer=peer: peer.fit(x, first))
        if (gap := objective(peer.coef_[0], peer.intercept_[0]) - best) < 1e-5:
            break
    each = ours / len(targets)
    print(
        f"{len(targets)} probes on {len(x):,} rows: {each:.4f} s each. scikit-learn takes "
        f"{theirs:.3f} s ({theirs / each:.0f}×), and its objective is {gap:+.1e} from ours."
    )


class Done(Exception):
    pass


def bare_hooks(model, ids, positions, layers):
    rows = []

    def keep(block, args, output):
        rows.append(output[0, positions].cpu())
        if len(rows) == len(layers):
            raise Done

    with ExitStack() as hooks, suppress(Done), torch.no_grad():
        for layer in layers:
            hooks.enter_context(model.model.layers[layer - 1].register_forward_hook(keep))
        model.model(ids[None], use_cache=False)
    return rows


def with_peak(call):
    """The better of two times, the result, and the GB that the call took beside the weights."""
    if not torch.cuda.is_available():
        return *timed(call, repeats=2), float("nan")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return *timed(call, repeats=2), (torch.cuda.max_memory_allocated() - before) / 1e9


def recording(config, device, small):
    from tests.recording.tiny import tiny_tokenizer

    with torch.device("cpu" if small else device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.to(device)
    ids = torch.randint(20, 250, (1000 if small else 36_000,))
    pieces = [piece.tolist() for piece in ids.chunk(2 * STEPS)]
    steps = [StepTokens(2 * n * len(pieces[0]), *pieces[2 * n : 2 * n + 2]) for n in range(STEPS)]
    run = lp.Trajectory("run", tokens=RecordedTokens(tuple(steps)), n_steps=STEPS)
    recorder = lp.ActivationRecorder(model, tiny_tokenizer())
    with tempfile.TemporaryDirectory() as folder:
        starting, store = timed(lambda: recorder.record([run], folder, progress=False))
        positions, expected = (
            torch.tensor(store.positions("run")),
            store.rows("run", store.layers[-1]),
        )
        arms = {
            "latentprog": lambda: list(recorder.capture(ids, positions).values()),
            "bare hooks": lambda: bare_hooks(model, ids.to(device), positions, store.layers),
        }
        print(f"{config.model_type}, {model.num_parameters() / 1e9:.1f}B, {len(ids):,} tokens")
        print(f"  a first `record`, with its checks and its file: {starting:.2f} s")
        for name, arm in arms.items():
            seconds, rows, peak = with_peak(arm)
            gap = (rows[-1].float() - expected).norm() / expected.float().norm()
            print(f"  {name}: {seconds:.2f} s, {peak:.1f} GB; rows {gap:.1%} from the stored ones")


SMALL = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 8}
SMALL |= {"num_key_value_heads": 2, "intermediate_size": 48, "vocab_size": 400}
SHARED = {"max_position_embeddings": 40_960, "head_dim": 128, "num_attention_heads": 32}


def dense(device, small):
    """The shape of Qwen3-8B."""
    shape = {"hidden_size": 4096, "num_hidden_layers": 36, "intermediate_size": 12_288}
    shape = SMALL if small else shape | {"num_key_value_heads": 8}
    recording(transformers.Qwen3Config(**SHARED | shape), device, small)


def moe(device, small):
    """The shape of Qwen3-30B-A3B."""
    shape = {"hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4}
    shape |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    few = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    recording(
        transformers.Qwen3MoeConfig(**SHARED | (SMALL | few if small else shape)), device, small
    )


def main():
    parts = {"tests": run_tests, "sweep": sweep, "dense": dense, "moe": moe}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"There is no part {unknown.pop()!r}.")
    if options.device == "sim":
        import tests.accelerator.stand_in  # noqa: F401
    elif options.device == "cuda" and not torch.cuda.is_available():
        parser.error("There is no GPU here. `--device sim --small` checks the script.")
    print_machine("transformers", "scikit-learn")
    statuses = []
    for name in options.parts or parts:
        seconds, status = timed(partial(parts[name], options.device, options.small))
        print(f"The part {name!r} took {seconds:.0f} s.")
        statuses.append(status)
        gc.collect()  # The next model needs the whole card.
        torch.cuda.empty_cache()
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
