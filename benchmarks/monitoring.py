"""What monitoring and steering add to the time of `generate`, and how exact the live scores are.

    python benchmarks/monitoring.py [--model NAME] [--batch 1 8] [--tokens 32] [--repeats 9]

The variants take turns, and each is compared with the plain call of the same round. A second plain
call shows the noise. "Record afterwards" is the alternative to monitoring: a second pass.
"""

import argparse
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from timing import print_machine, timed

import latentprog as lp

PROMPT_TOKENS = 32
N_PROBES = 4


def random_probes(recorder, ids):
    """A probe at each of the recorder's layers. What it reads does not change its cost."""
    rows = recorder.capture(ids)
    labels = np.arange(len(ids)) % 2
    return [lp.LinearProbe(1.0, layer=layer).fit(x, labels) for layer, x in rows.items()]


def compare(recorder, batch, tokens, repeats):
    model = recorder.stream.model
    ids = torch.randint(100, 1000, (batch, PROMPT_TOKENS), device=recorder.stream.device)
    probes = random_probes(recorder, ids[0])
    monitor = lp.Monitor(model, probes)

    def generate(context=nullcontext, **options):
        with context():
            return model.generate(
                ids, max_new_tokens=tokens, do_sample=False, eos_token_id=None, **options
            )

    def record_afterwards():
        captured = [recorder.capture(row, range(-tokens, -1)) for row in generate()]
        return np.array([[p.decision_function(rows[p.layer]) for p in probes] for rows in captured])

    variants = {
        "plain": generate,
        "plain again": generate,
        "monitor": partial(generate, lambda: monitor),
        "monitor, callback": partial(
            generate, lambda: lp.Monitor(model, probes, callback=lambda *_: None)
        ),
        "steer": partial(generate, lambda: lp.steer(model, probes[1], 1.0, positions="generated")),
        "record afterwards": record_afterwards,
    }
    variants["monitor"]()
    gap = np.abs(monitor.scores[:, :-1] - record_afterwards().transpose(0, 2, 1)).max()
    seconds = {name: [] for name in variants}
    for turn in range(repeats):
        for name in np.roll(list(variants), turn):
            seconds[name].append(timed(variants[name])[0])
    plain = np.array(seconds.pop("plain"))
    print(
        f"batch {batch}: plain {np.median(plain):.3f} s; live and recorded logits within {gap:.1e}"
    )
    for name, own in seconds.items():
        low, median, high = np.quantile(own / plain - 1, [0.25, 0.5, 0.75])
        print(f"  {name:18} {median:+.1%} (quartiles {low:+.1%}, {high:+.1%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()

    print_machine("transformers")
    torch.manual_seed(0)
    stream = lp.ActivationRecorder(options.model).stream
    layers = [stream.n_blocks * (i + 1) // N_PROBES for i in range(N_PROBES)]
    recorder = lp.ActivationRecorder(stream.model, layers=layers)
    for batch in options.batch:
        compare(recorder, batch, options.tokens, options.repeats)


if __name__ == "__main__":
    main()
