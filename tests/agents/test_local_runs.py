"""Runs of a tiny random model. A reply prefix gives its noise something to do."""

import dataclasses

import pytest
import torch

import latentprog as lp
from latentprog.agents import LocalModel, Rewrite, Shell, generate_runs
from latentprog.labeling import SandboxUnavailableError
from latentprog.trajectories.tokens import vocabulary_hash
from tests.recording.tiny import TEMPLATE, tiny_model, tiny_tokenizer

TASKS = lp.data.repair_tasks()[:2]
BRIEF = Shell(system_template="Use bash.", instance_template="{{task}}")
FIX = "```python\ndef last(items):\n    return items[-1]  # it's $HOME\n```"


def local(template=TEMPLATE, context=2048, **options):
    tokenizer = tiny_tokenizer(template)
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=context)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return LocalModel(model, tokenizer, **{"max_new_tokens": 6} | options)


def generate(model, out, tasks=TASKS[:1], **options):
    defaults = {"actions": Rewrite(), "max_steps": 2, "progress": False}
    return generate_runs(model, tasks, out, **defaults | options)


def command(text):
    return f"```mswea_bash_command\n{text}\n```"


def test_a_rewrite_is_tested_shown_and_labelled(tmp_path):
    runs = generate(local(reply_prefix=FIX), tmp_path, TASKS)
    assert "return items[0]" in runs["last/0"].prompt
    assert runs["last/0"].steps[0].output == "All tests pass. Try a different way."
    assert runs["first/0"].steps[0].output == "Failed: NameError. Try a different way."
    assert "+    return items[-1]  # it's $HOME\n" in runs["last/0"].versions[1].patch
    runs = lp.labeling.label_runs(runs, TASKS, progress=False)
    assert runs["last/0"].edit_steps == (0,)
    assert runs["last/0"].labels("full_correctness").tolist() == [0, 1]
    assert runs["first/0"].labels("regression").tolist() == [0, 1]


@pytest.mark.parametrize("rewrites_history", [False, True])
def test_the_stored_ids_are_those_that_the_model_read(tmp_path, rewrites_history):
    forget = "m.content if m.role != 'assistant' else '...'"
    model = local(TEMPLATE.replace("m.content | trim", forget if rewrites_history else "m.content"))
    read = {}
    model.model.register_forward_pre_hook(
        lambda _, __, inputs: read.update(
            zip(inputs["position_ids"][0].tolist(), inputs["input_ids"][0].tolist(), strict=True)
        ),
        with_kwargs=True,
    )

    def compare(run):
        *_, (prompt, reply) = run.tokens.turns()
        ids = (prompt + reply)[:-1]
        run.metadata.setdefault("same", []).append(ids == [read[i] for i in range(len(ids))])

    [run] = generate(model, tmp_path, max_steps=4, on_step=compare)
    assert run.metadata["same"] == [True] * 4
    assert run.tokens.vocabulary_hash == vocabulary_hash(model.tokenizer.get_vocab())
    turns = list(run.tokens.turns())
    # Random bytes are not text, so encoding these replies again would give other ids.
    assert any(model.encode(model.decode(reply)) != reply for _, reply in turns)
    continues = [
        step.kept == len(prompt + reply)
        for (prompt, reply), step in zip(turns, run.tokens.steps[1:], strict=False)
    ]
    assert continues == [not rewrites_history] * 3


def test_a_stored_run_has_the_logprob_and_entropy_of_each_token(tmp_path):
    model = local(temperature=0.7)
    [run] = generate(model, tmp_path)
    for step, (prompt, reply) in zip(run.tokens.steps, run.tokens.turns(), strict=True):
        logits = model.model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        plain = torch.distributions.Categorical(logits=logits)
        assert step.logprobs == pytest.approx(
            plain.log_prob(torch.tensor(reply)).tolist(), abs=1e-4
        )
        assert step.entropies == pytest.approx(plain.entropy().tolist(), abs=1e-4)


def test_every_malformed_reply_is_a_step(tmp_path):
    [run] = generate(local(), tmp_path, actions=BRIEF, max_steps=5)
    assert (run.n_steps, run.edit_steps, run.exit_status) == (5, (), "LimitsExceeded")
    assert all(not step.tool_calls and "one action" in step.output.lower() for step in run.steps)


@pytest.mark.parametrize(
    ("opened_by_template", "prefix", "ran"),
    [
        ("", f"<think>{command('touch a')}</think>{command('touch b')}", ["touch b"]),
        ("", f"<think>{command('touch a')}", []),
        ("<think>", f"{command('touch a')}</think>{command('touch b')}", ["touch b"]),
        ("", command("echo '<think>'"), ["echo '<think>'"]),
    ],
)
def test_a_command_in_a_thought_does_not_run(tmp_path, opened_by_template, prefix, ran):
    model = local(TEMPLATE + opened_by_template, reply_prefix=prefix)
    [run] = generate(model, tmp_path, actions=BRIEF, max_steps=1)
    assert [call.command for call in run.steps[0].tool_calls] == ran


def test_a_callback_keeps_metadata_and_stops_a_run(tmp_path):
    def watch(run):
        run.metadata.setdefault("edits", []).append(len(run.edit_steps))
        return "Alarm" if run.n_steps == 3 else None

    model = local(reply_prefix=command("echo x >> notes"))
    runs = generate(model, tmp_path, actions=BRIEF, max_steps=9, n_rollouts=2, on_step=watch)
    for run in runs:
        assert (run.n_steps, run.exit_status, run.metadata["edits"]) == (3, "Alarm", [1, 2, 3])


def test_a_full_context_ends_the_run(tmp_path):
    [run] = generate(local(context=300, reply_prefix=FIX), tmp_path, max_steps=9)
    *_, (prompt, reply) = run.tokens.turns()
    assert run.exit_status == "ContextWindowExceeded"
    assert len(prompt + reply) <= 300


def test_runs_depend_on_the_seed_and_not_on_the_workers(tmp_path):
    def replies(name, seed, workers):
        runs = generate(local(seed=seed), tmp_path / name, n_rollouts=3, workers=workers)
        return [tuple(run.tokens.steps[-1].generated) for run in runs]

    alone = replies("a", 0, 1)
    assert replies("b", 0, 3) == alone
    assert len({*alone, *replies("c", 1, 3)}) == 6


def test_resuming_with_other_settings_is_refused(tmp_path):
    generate(local(), tmp_path)
    with pytest.raises(ValueError, match=r"temperature is 1\.0 there, but 0\.5 here"):
        generate(local(temperature=0.5), tmp_path, n_rollouts=2)
    with pytest.raises(ValueError, match="prompts is"):
        generate(local(), tmp_path, actions=Rewrite(system_template="Other."))
    with pytest.raises(ValueError, match="task is"):
        generate(local(), tmp_path, [dataclasses.replace(TASKS[0], prompt="Other.")])
    assert len(list(tmp_path.iterdir())) == 1


def test_nothing_runs_without_a_sandbox(tmp_path, monkeypatch):
    model = local()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxUnavailableError, match="install bubblewrap"):
        generate(model, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": []}, "no tasks"),
        ({"tasks": TASKS + TASKS}, "duplicates"),
        ({"tasks": [dataclasses.replace(TASKS[0], prompt="")]}, "no prompt"),
        ({"n_rollouts": 0}, "n_rollouts must be an int of at least 1"),
        ({"actions": Rewrite("absent.py")}, "'last' has no text file 'absent.py'"),
        ({"on_step": lambda run: True}, "exit status such as"),
    ],
)
def test_bad_arguments_are_named(tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        generate(local(), tmp_path, **options)


def test_unusable_models_are_named(tmp_path):
    with pytest.raises(TypeError, match=r"Use LocalModel\("):
        generate(tiny_model(), tmp_path)
    with pytest.raises(ValueError, match="no chat template"):
        LocalModel(tiny_model(), tiny_tokenizer(None))
    with pytest.raises(ValueError, match="pass its tokenizer"):
        LocalModel(tiny_model())
    with pytest.raises(ValueError, match=r"model\.eval"):
        LocalModel(tiny_model().train(), tiny_tokenizer())
