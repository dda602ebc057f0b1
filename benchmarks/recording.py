"""Time the recorder beside its peers, each in a process of its own.

    python benchmarks/recording.py long RUNS        one run, cut to --tokens
    python benchmarks/recording.py pooled RUNS      the same with pool="step"
    python benchmarks/recording.py rollouts RUNS    every rollout of --count tasks, cut to --tokens
    python benchmarks/recording.py rewriting        30 steps whose template drops old reasoning
    python benchmarks/recording.py programs         --count short programs, pooled

The recorder's time includes rendering and writing. The peers are handed the token ids, already cut
after the last wanted row, and store nothing. Every arm's rows are checked against the recorder's.
Memory is the rise in peak resident memory, read from Linux's /proc.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from recording_peers import LAYERS, PEERS
from timing import print_machine, reset_peak_memory, resident_mb, timed

import latentprog as lp
from latentprog.recording import load_model, load_tokenizer
from latentprog.recording.contexts import Found
from latentprog.recording.planning import Planner
from latentprog.recording.plans import RowRule
from latentprog.trajectories import Message

ARMS = {
    "long": ["hooks", "nnsight", "hidden_states", "hidden_states_and_logits", "transformer_lens"],
    "pooled": ["hooks"],
    "rollouts": ["nnsight"],
    "rewriting": ["hooks"],
    "programs": ["hooks", "nnsight", "hooks_one_at_a_time"],
}
FORGETFUL_TEMPLATE = """\
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}\
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def rewriting_run():
    messages = [Message("user", "The parser drops the last field of a quoted row. Fix it. " * 20)]
    for step in range(30):
        thought = f"Line {step} may hold the fault, so I will read around it and test again. " * 2
        command = f"sed -n '{step}p' parser.py && python -m pytest -q tests/test_parser.py"
        output = f"fields.append(row[{step}])\nFAILED tests/test_parser.py::test_quoted\n" * 2
        messages += [Message("assistant", command, thought), Message("user", output)]
    return lp.Trajectory("rewriting", messages=messages)


def chosen_runs(args, planner, rule):
    if args.work == "rewriting":
        return [rewriting_run()]
    runs = lp.TrajectoryDataset.load(args.runs, progress=False)
    if args.work in ("long", "pooled"):  # the first run that has a row at its very end
        ends = ((run, planner.plan(run, rule).row_positions.max(initial=0)) for run in runs)
        return [next(run for run, end in ends if end >= args.tokens - rule.stride)]
    tasks = list(runs.by_task().values())
    return [run for task in tasks[:: len(tasks) // args.count][: args.count] for run in task]


def runs_job(args, model, tokenizer, folder):
    """A call that does the work, and returns a call that gives the deepest layer's rows."""
    template = FORGETFUL_TEMPLATE if args.work == "rewriting" else None
    pool, planner = "step" if args.work == "pooled" else None, Planner(tokenizer, template, {})
    rule = RowRule(1 if pool else 5, "auto", False, False, args.tokens, pool)
    runs = chosen_runs(args, planner, rule)

    def record():
        recorder = lp.ActivationRecorder(model, tokenizer, LAYERS, chat_template=template)
        options = {"max_tokens": args.tokens, "too_long": "truncate", "progress": False}
        store = recorder.record(runs, tempfile.mkdtemp(dir=folder), pool=pool, **options)
        return lambda: torch.cat([store.rows(run.id, LAYERS[-1]) for run in runs])

    contexts = [context for run in runs for context in planner.plan(run, rule).contexts()]
    inputs = [(torch.tensor(c.ids[: c.positions[-1] + 1]).long(), c.positions) for c in contexts]

    def replay(read):
        if pool:
            (ids, _), spans = inputs[0], contexts[0].spans
            sums = read(ids[None], lambda h: torch.stack([h[0, a:b].sum(0) for a, b in spans]))
            return lambda: planner.plan(runs[0], rule).rows([Found(sums[-1][None], None)])[0]
        rows = [read(ids[None], lambda hidden, at=at: hidden[0, at])[-1] for ids, at in inputs]
        return lambda: torch.cat(rows)

    return record, replay, sum(len(ids) for ids, _ in inputs)


def programs_job(args, model, tokenizer, folder):
    programs = list(lp.ProgramCorpus.builtin())
    sample = np.random.default_rng(0).permutation(len(programs))[: args.count]
    sequences = [torch.tensor(tokenizer.encode(programs[i].source)) for i in sample]
    spans = [[(1, len(ids))] for ids in sequences]

    def pool():
        means = lp.ActivationRecorder(model, layers=LAYERS).pool(sequences, spans, progress=False)
        return lambda: means[:, 0, -1]

    def replay(read):
        size = 1 if args.arm.endswith("one_at_a_time") else 8
        order = torch.tensor([len(ids) for ids in sequences]).argsort()
        means = []
        for batch in order.split(size):
            members = [sequences[i] for i in batch]
            ids = torch.nn.utils.rnn.pad_sequence(members, batch_first=True)

            def mean(hidden, members=members):
                return torch.stack([hidden[i, 1 : len(m)].mean(0) for i, m in enumerate(members)])

            means.append(read(ids, mean)[-1])
        return lambda: torch.cat(means)[order.argsort()]

    return pool, replay, sum(map(len, sequences))


def run_arm(args):
    model, tokenizer = load_model(args.model), load_tokenizer(args.model)
    job = programs_job if args.work == "programs" else runs_job
    ours, replay, n_tokens = job(args, model, tokenizer, args.folder)
    warm_up = torch.arange(32)[None]
    with torch.no_grad():
        model(warm_up.to(model.device))  # pages the weights in
        read = PEERS.get(args.arm, PEERS["hooks"])(model, tokenizer)
        read(warm_up, torch.clone)
        before = reset_peak_memory()
        call = ours if args.arm == "latentprog" else lambda: replay(read)
        seconds, rows = timed(call, args.repeats)
    memory = resident_mb("VmHWM") - before
    np.save(Path(args.folder) / f"{args.arm}.npy", rows().float().cpu().numpy())
    print(json.dumps([seconds, memory, n_tokens]))


def compare(args):
    print_machine("transformers", "nnsight", "transformer-lens")
    with tempfile.TemporaryDirectory() as folder:
        for arm in ["latentprog", *ARMS[args.work]]:
            command = [sys.executable, *sys.argv, "--arm", arm, "--folder", folder]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            seconds, memory, n_tokens = json.loads(done.stdout.splitlines()[-1])
            rows = np.load(Path(folder) / f"{arm}.npy")
            if arm == "latentprog":
                our_seconds, our_rows = seconds, rows
                print(f"{args.work}: {n_tokens} tokens, {len(rows)} rows, layers {LAYERS}")
            difference = np.abs(rows - our_rows).max() / np.abs(our_rows).max()
            print(
                f"{arm:26}{seconds:7.2f} s{seconds / our_seconds:7.2f}×{memory:7.0f} MB"
                f"   rows differ by {difference:.0e}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", choices=ARMS)
    parser.add_argument("runs", nargs="?", help="a file or folder of runs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--count", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--arm", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    run_arm(arguments) if arguments.arm else compare(arguments)
