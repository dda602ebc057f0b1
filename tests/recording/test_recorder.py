import dataclasses
import errno
import json
import multiprocessing
import os
import resource
import signal
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers

from latentprog import ActivationRecorder, ActivationStore, Trajectory, TrajectoryDataset
from latentprog.trajectories import Message, RecordedTokens
from latentprog.trajectories.tokens import vocabulary_hash
from tests.recording.tiny import (
    TEMPLATE,
    assert_close,
    count_tokens,
    random_ids,
    reference,
    tiny_model,
    tiny_run,
    tiny_tokenizer,
)
from tests.trajectories.samples import compact_turns

LAYERS = [0, 2, 4]
TOKENIZER = tiny_tokenizer()


def record(runs, path, model=None, *, recorder=None, **options):
    recorder = {"tokenizer": TOKENIZER, "layers": LAYERS} | (recorder or {})
    options = {"progress": False} | options
    return ActivationRecorder(model or tiny_model(), **recorder).record(runs, path, **options)


def spelled_turns(run, forget=False):
    """Each step's prompt and reply ids, spelled out with no template engine."""
    history = ""
    for message in run.messages:
        header = f"<|start|>{message.role}\n"
        thought = f"<think>{message.reasoning}</think>" if message.reasoning else ""
        said = message.content.strip() + "".join(
            f"<call>{json.dumps({'name': call.name, 'arguments': call.arguments})}</call>"
            for call in message.tool_calls
        )
        if message.role == "assistant":
            yield TOKENIZER.encode(history + header), TOKENIZER.encode(f"{thought}{said}<|end|>")
        history += f"{header}{'' if forget else thought}{said}<|end|>\n"


def assert_replays(store, run_id, model, turns):
    """The store holds what one pass for each step gives."""
    tokens = [
        (step, position, states[:, position])
        for step, (prompt, reply) in enumerate(turns)
        for states in [reference(model, prompt + reply)]
        for position in range(len(prompt), len(prompt) + len(reply))
    ]
    steps, positions, rows = zip(*tokens[:: store.stride], strict=True)
    assert store.steps(run_id).tolist() == list(steps)
    assert store.positions(run_id).tolist() == list(positions)
    for layer in store.layers:
        assert_close(store.rows(run_id, layer), torch.stack(rows)[:, layer])


def with_ids(run, turns, **fields):
    fields = {"vocabulary_hash": vocabulary_hash(TOKENIZER.get_vocab())} | fields
    return run.replace(tokens=RecordedTokens(compact_turns(turns), **fields))


def forked(target, *args):
    process = multiprocessing.get_context("fork").Process(target=target, args=args)
    process.start()
    return process


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_moe", "gemma4", "mistral3"])
@pytest.mark.parametrize("forget", [False, True])
def test_each_step_is_recorded_in_the_context_that_the_model_had(family, forget, tmp_path):
    model = tiny_model(family)
    runs = [tiny_run(name, reasoning=True, calls=True) for name in ("a", "b")]
    store = record(runs, tmp_path, model, recorder={"template_options": {"forget": forget}})
    for run in runs:
        assert_replays(store, run.id, model, spelled_turns(run, forget))
        assert store.info(run.id).rendering == "template"


class LaterLlama(transformers.LlamaModel):
    """Takes its cache by the name of later releases, which TransformerLens keeps from our tests."""

    def forward(self, input_ids, position_ids=None, cache=None, use_cache=None):
        return super().forward(input_ids, None, position_ids, cache, use_cache=use_cache)


@pytest.mark.parametrize("decoder", [transformers.LlamaModel, LaterLlama])
def test_shared_prefixes_are_computed_once(decoder, tmp_path):
    model, runs = tiny_model(), [tiny_run(name, n_steps=12, reasoning=True) for name in "abc"]
    model.model.__class__ = decoder
    counts = count_tokens(model)
    record(runs, tmp_path, model, stride=1, recorder={"template_options": {"forget": True}})
    sequences = [prompt + reply for run in runs for prompt, reply in spelled_turns(run, True)]
    distinct = {tuple(ids[: i + 1]) for ids in sequences for i in range(len(ids))}
    assert len(distinct) <= sum(counts) < 1.05 * len(distinct)


def test_a_run_whose_history_stands_takes_one_pass(tmp_path):
    model = tiny_model()
    counts = count_tokens(model)
    store = record([tiny_run(n_steps=8)], tmp_path, model)
    assert counts == [8, store.positions("run")[-1] + 1]  # after the tokens of its origin


def test_sampled_ids_come_first(tmp_path):
    model, ids = tiny_model(), random_ids(90).tolist()
    # The last prompt is a compacted history.
    turns = [(ids[:30], ids[30:42]), (ids[:50], []), (ids[:20] + ids[60:70], ids[70:])]
    store = record([with_ids(tiny_run(), turns)], tmp_path, model)
    assert_replays(store, "run", model, turns)
    assert store.info("run").rendering == "sampled"


@pytest.mark.parametrize(
    ("fields", "tokens", "rendering"),
    [
        ({"source": "rendered"}, "auto", "template"),
        ({"source": "rendered"}, "recorded", "rendered"),
        ({"vocabulary_hash": "another"}, "auto", "template"),
        ({"vocabulary_hash": None}, "auto", "sampled"),
        ({}, "template", "template"),
    ],
)
def test_the_store_says_which_rendering_was_used(fields, tokens, rendering, tmp_path):
    model, run = tiny_model(), tiny_run()
    own = [(prompt[5:], reply) for prompt, reply in spelled_turns(run)]
    store = record([with_ids(run, own, **fields)], tmp_path, model, tokens=tokens)
    assert store.info("run").rendering == rendering
    assert_replays(store, "run", model, spelled_turns(run) if rendering == "template" else own)


def test_ids_of_another_tokenizer_cannot_be_insisted_on(tmp_path):
    run = with_ids(tiny_run(n_steps=1), [([5, 6], [7, 8])], vocabulary_hash=None)
    with pytest.raises(ValueError, match=r"'run'.*another tokenizer"):
        record([run], tmp_path, tokens="recorded")


@pytest.mark.parametrize("sampled", [False, True])
def test_row_texts_join_to_the_reply_and_visible_only_keeps_the_content(sampled, tmp_path):
    run = tiny_run("é🙂", reasoning=True, calls=True)
    turns = list(spelled_turns(run))
    run = with_ids(run, turns) if sampled else run
    store = record([run], tmp_path / "all", stride=2)
    visible = record([run], tmp_path / "visible", stride=1, visible_only=True)
    for step, (prompt, reply) in enumerate(turns):
        pieces = np.array(store.row_texts(run.id))[store.steps(run.id) == step]
        assert "".join(pieces) == TOKENIZER.decode(reply)
        kept = np.array(prompt + reply)[visible.positions(run.id)[visible.steps(run.id) == step]]
        assert TOKENIZER.decode(kept) == run.steps[step].content


def test_reasoning_is_dropped_only_on_request(tmp_path):
    model, run = tiny_model(), tiny_run(reasoning=True)
    blind = {"chat_template": TEMPLATE.replace("m.reasoning_content and", "false and")}
    with pytest.raises(ValueError, match=r"'run'.*drops the reasoning"):
        record([run], tmp_path, model, recorder=blind)
    store = record([run], tmp_path, model, recorder=blind, drop_reasoning=True)
    assert_replays(store, "run", model, spelled_turns(tiny_run()))


def test_a_tokenizer_without_a_template_needs_one(tmp_path):
    bare = {"tokenizer": tiny_tokenizer(template=None)}
    with pytest.raises(ValueError, match=r"no chat template.*chat_template="):
        record([tiny_run()], tmp_path, recorder=bare)
    assert len(record([tiny_run()], tmp_path, recorder=bare | {"chat_template": TEMPLATE})) == 1


def test_a_run_that_is_too_long_is_refused_skipped_or_truncated(tmp_path):
    model = tiny_model(max_position_embeddings=200)
    runs = [tiny_run("short", n_steps=1), tiny_run("long", n_steps=6)]
    with pytest.raises(ValueError, match=r"200 tokens: \['long'\]"):
        record(runs, tmp_path, model)
    assert not list(tmp_path.iterdir())

    store = record(runs, tmp_path, model, too_long="skip")
    assert (store.run_ids, store.skipped, store.info("long").cut_at) == (["short"], ["long"], 200)
    store.check_matches(runs)

    record(runs, tmp_path, model, too_long="truncate")
    assert (store.skipped, store.info("long").cut_at, store.info("short").cut_at) == ([], 200, None)
    turns = [(p, reply[: 200 - len(p)]) for p, reply in spelled_turns(runs[1]) if len(p) < 200]
    assert_replays(store, "long", model, turns)
    with pytest.raises(ValueError, match="'long' truncated"):
        record(runs, tmp_path, model)


def test_runs_without_a_task_steps_or_whole_characters_still_record(tmp_path):
    cut_emoji = [Message("user", "\ud83d"), Message("assistant", "Done \ud83d")]
    runs = [
        Trajectory("silent", messages=[Message("user", "Go")]),
        Trajectory("cut", messages=cut_emoji),
    ]
    store = record(runs, tmp_path)
    assert store.rows("silent", 2).shape == (0, 32)
    assert "".join(store.row_texts("cut")) == "Done \ud83d<|end|>"


def test_contents_are_fetched_once(tmp_path):
    run, fetches = tiny_run(), []
    record([run.offloaded(lambda: fetches.append(1) or run.contents)], tmp_path)
    assert len(fetches) == 1


def test_large_values_survive_and_non_finite_ones_are_refused(tmp_path):
    model = tiny_model().bfloat16()
    model.model.embed_tokens.weight.data *= 1e7
    rows = record([tiny_run()], tmp_path / "large", model).rows("run", 2)
    assert rows.dtype == torch.bfloat16
    assert 65504 < rows.abs().max() < torch.inf
    with pytest.raises(ValueError, match=r"'run' at layer 0 are not all finite.*bfloat16"):
        record([tiny_run()], tmp_path / "overflow", model.half())
    assert len(ActivationStore.open(tmp_path / "overflow")) == 0


def test_resuming_records_only_what_is_missing_or_damaged(tmp_path):
    model, runs = tiny_model(), [tiny_run(name, task_id=name) for name in "abc"]
    store = record(runs[:2], tmp_path, model)
    before = store.fingerprint(["a", "b"])
    (damaged,) = (tmp_path / "rows").glob("b.*")
    damaged.write_bytes(damaged.read_bytes()[:-9] + bytes(9))
    counts = count_tokens(model)
    with pytest.warns(UserWarning, match=damaged.name):
        record([run.with_labels("solved", 1) for run in runs], tmp_path, model)
    assert len(counts) == 1 + 2
    assert (store.run_ids, store.fingerprint(["a", "b"])) == (["a", "b", "c"], before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stride": 3}, "stride is 5 there, but 3 here"),
        ({"visible_only": True}, "visible_only"),
        ({"max_tokens": 999}, "max_tokens"),
        ({"model": tiny_model(seed=1)}, "model_fingerprint"),
        ({"model": tiny_model().bfloat16()}, "dtype"),
        ({"recorder": {"layers": [1]}}, "layers"),
        ({"recorder": {"tokenizer": tiny_tokenizer(text="other words")}}, "vocabulary_hash"),
        ({"recorder": {"chat_template": "x" + TEMPLATE}}, "chat_template"),
        ({"runs": [tiny_run(task_id="another prompt")]}, r"changed since recording: \['run'\]"),
    ],
)
def test_a_mismatched_resume_is_refused(change, message, tmp_path):
    record([tiny_run()], tmp_path)
    with pytest.raises(ValueError, match=message):
        record(**{"runs": [tiny_run(), tiny_run("new")], "path": tmp_path} | change)
    assert ActivationStore.open(tmp_path).run_ids == ["run"]


def test_rows_made_elsewhere_are_not_mixed_in(tmp_path):
    ActivationStore.create(tmp_path).add("other", {0: torch.ones(1, 32)}, steps=[0])
    with pytest.raises(ValueError, match="made elsewhere"):
        record([tiny_run()], tmp_path)


def test_only_content_decides_whether_a_run_matches(tmp_path):
    run = tiny_run(calls=True, reasoning=True)
    store = record([run], tmp_path / "store")
    TrajectoryDataset([run.with_labels("solved", 0)]).save(tmp_path / "runs.jsonl")
    store.check_matches(TrajectoryDataset.load(tmp_path / "runs.jsonl"))
    store.check_matches([Trajectory.from_labels("run", labels={"solved": [0, 0, 1]})])
    rethought = [dataclasses.replace(m, reasoning=m.reasoning and "No.") for m in run.messages]
    for changed in (run.replace(messages=rethought), with_ids(run, spelled_turns(run))):
        with pytest.raises(ValueError, match="changed"):
            store.check_matches([changed])


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        ([], {}, "empty"),
        ([tiny_run(), tiny_run()], {}, "duplicates"),
        ([Trajectory.from_labels("bare", labels={"x": [1]})], {}, "'bare'.*no messages"),
        ([with_ids(tiny_run(n_steps=1), [([1], [777])])], {}, "777"),
        ([tiny_run()], {"stride": 0}, "stride"),
        ([tiny_run()], {"too_long": "cut"}, "too_long"),
        ([tiny_run()], {"tokens": "recorded"}, "no recorded token ids"),
    ],
)
def test_bad_input_is_refused_before_any_work(runs, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        record(runs, tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_the_disk_space_is_stated_first(tmp_path, capsys):
    record([tiny_run(n_steps=9)], tmp_path, stride=1, progress=True)
    stated = float(capsys.readouterr().err.partition("This needs ")[2].partition("kB")[0]) * 1000
    (written,) = (tmp_path / "rows").iterdir()
    assert stated == pytest.approx(written.stat().st_size, rel=0.1)


def test_a_failed_write_loses_only_the_run_in_progress(tmp_path):
    runs = [tiny_run("small", "first", n_steps=1), tiny_run("large", "second", n_steps=20)]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # as a full disk would
    try:
        with pytest.raises(OSError, match="large") as failure:
            record(runs, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert len(list((tmp_path / "rows").iterdir())) == 1
    assert record(runs, tmp_path).run_ids == ["large", "small"]


def test_a_kill_loses_only_the_run_in_progress(tmp_path):
    model, runs = tiny_model(), [tiny_run(name) for name in "abc"]

    def record_until_killed():
        def kill(*_):
            if list((tmp_path / "rows").glob("*.safetensors")):
                os.kill(os.getpid(), signal.SIGKILL)

        torch.set_num_threads(1)
        model.model.register_forward_pre_hook(kill)
        record(runs, tmp_path, model)

    (process := forked(record_until_killed)).join()
    assert process.exitcode == -signal.SIGKILL
    assert len(ActivationStore.open(tmp_path)) == 1  # although its task was not finished
    (abandoned := tmp_path / "rows" / ".0.partial").touch()
    os.utime(abandoned, (0, 0))
    store = record(runs, tmp_path, model)
    assert not abandoned.exists()
    for run in runs:
        assert_replays(store, run.id, model, spelled_turns(run))


def test_processes_divide_the_same_runs_between_them(tmp_path):
    model, runs = tiny_model(), [tiny_run(f"run{i}", f"task{i}") for i in range(12)]
    passes = multiprocessing.get_context("fork").SimpleQueue()

    def record_all():
        torch.set_num_threads(1)
        counts = count_tokens(model)
        assert len(record(runs, tmp_path, model)) == len(runs)
        passes.put(len(counts) - 1)

    processes = [forked(record_all) for _ in range(3)]
    for process in processes:
        process.join()
        assert process.exitcode == 0
    assert sum(passes.get() for _ in processes) == len(runs)
    for run in runs:
        assert_replays(ActivationStore.open(tmp_path), run.id, model, spelled_turns(run))


@pytest.mark.parametrize(("chunk_size", "stored"), [("auto", 5), (None, 4)])
def test_a_run_that_does_not_fit_is_read_in_chunks_and_costs_no_other(chunk_size, stored, tmp_path):
    model, alive = tiny_model(), []

    def allocate(block, args):
        alive.append(weakref.ref(args[0]))
        if sum(state.shape[1] for ref in alive if (state := ref()) is not None) > 800:
            raise torch.OutOfMemoryError("The device is full.")

    runs = [
        tiny_run("long", "t0", n_steps=16),
        *(tiny_run(f"r{n}", f"t{n // 2}") for n in range(4)),
    ]
    for block in model.model.layers:
        block.register_forward_pre_hook(allocate)
    with pytest.raises(torch.OutOfMemoryError) if chunk_size is None else nullcontext():
        record(runs, tmp_path, model, recorder={"chunk_size": chunk_size})
    store = ActivationStore.open(tmp_path)
    assert len(store) == stored
    for run in runs[5 - stored :]:
        assert_replays(store, run.id, tiny_model(), spelled_turns(run))


def test_a_run_of_mini_swe_agent_still_matches_now_that_its_ids_are_read(tmp_path):
    run = tiny_run().replace(metadata={"format": "mini-swe-agent-v2"})
    known = run.replace(tokens=RecordedTokens(compact_turns(spelled_turns(run))))
    record([run], tmp_path / "rendered").check_matches([known])
    with pytest.raises(ValueError, match="changed since recording"):
        record([known], tmp_path / "sampled").check_matches([run])
