"""Simulated runs with transcripts, whose rows hold confounds and perhaps some look-ahead."""

import numpy as np

import latentprog as lp
from latentprog.trajectories import Message

CONFOUNDS = ("output", "reply", "trait", "writer")
WORLDS = {name: (name,) for name in CONFOUNDS} | {"mix": CONFOUNDS}
WIDTH, VOCABULARY, FURTHEST_HINT = 24, 2000, 8
HOPEFUL = range(20, 30)  # the words that a reply uses more as its fix comes nearer


def world(
    path, confounds, look_ahead=0, *, tasks=130, rollouts=8, steps=14, words=20, noise=1.0, seed=0
):
    """A store at `path` and its runs, which are solved from a random step on.

    The rows always hold the label now and the task's ease. Each confound foretells the fix, and the
    rows hold it too:

    - "output": the last output counts failing tests, which fall as the fix comes nearer;
    - "reply": the reply grows hopeful, and the rows hold the mean embedding of its words;
    - "trait": each run has a skill, which no text shows;
    - "writer": half the rollouts come from a stronger model.

    Only `look_ahead` is more than that: the rows then say that the fix is so many steps away.
    """
    generator, t = np.random.default_rng(seed), np.arange(steps)
    embeddings = generator.normal(size=(VOCABULARY, 8))
    embeddings[HOPEFUL, 0] += 3
    store, runs = lp.ActivationStore.create(path), []

    def filler():
        return generator.zipf(1.2, generator.integers(words // 2, 2 * words)) % VOCABULARY

    def spelt(ids):
        return " ".join(f"w{each}" for each in ids)

    for task in range(tasks):
        ease, prompt = 0.5 * generator.normal(), spelt(filler())
        for rollout in range(rollouts):
            skill = generator.normal() * ("trait" in confounds)
            is_strong = rollout % 2 * ("writer" in confounds)
            solved_at = generator.geometric(1 / (1 + np.exp(2.4 - ease - skill - 1.2 * is_strong)))
            to_go = np.where(t < solved_at, solved_at - t, 0).clip(max=FURTHEST_HINT)
            failing = (to_go + generator.normal(0, 4, steps)).round().clip(1, 12).astype(int)
            if "output" not in confounds:
                failing = generator.integers(1, 13, steps)
            replies = [filler() for _ in t]
            for reply, left in zip(replies, to_go, strict=True):
                hope = 0.1 * (1 - left / FURTHEST_HINT) * ("reply" in confounds)
                swapped = generator.random(len(reply)) < 0.05 + hope
                reply[swapped] = generator.choice(HOPEFUL, swapped.sum())

            state = np.zeros((steps, WIDTH))
            state[:, :4] = np.column_stack(
                np.broadcast_arrays(2 * (t >= solved_at), 2 * ease, 2 * skill, 3 * is_strong)
            )
            state[1:, 4] = failing[1:] / 2 * ("output" in confounds)
            if "reply" in confounds:
                state[:, 5:13] = [4 * embeddings[reply].mean(axis=0) for reply in replies]
            for k in range(1, look_ahead + 1):
                state[:, 12 + k] = 2 * (t + k == solved_at)
            rows = np.repeat(state, 2, axis=0) + generator.normal(0, noise, (2 * steps, WIDTH))
            store.add(f"{task}/{rollout}", {1: rows.astype(np.float32)}, steps=np.repeat(t, 2))

            messages = [Message("user", prompt)]
            for reply, count in zip(replies, [*failing[1:], 0], strict=True):
                output = f"{spelt(filler())} {count} failed"
                messages += [Message("assistant", spelt(reply)), Message("tool", output)]
            runs.append(
                lp.Trajectory(
                    f"{task}/{rollout}",
                    task_id=str(task),
                    messages=messages,
                    labels={"solved": t >= solved_at},
                    model="strong" if is_strong else "weak",
                )
            )
    return store, lp.TrajectoryDataset(runs)
