import json
from pathlib import Path

import pytest
import torch
from tokenizers.processors import TemplateProcessing

import latentprog as lp
from latentprog.equivalence import Embeddings, build_prompt, embed
from tests.equivalence.samples import program_lines, write_lines
from tests.recording.tiny import assert_close, count_tokens, reference, tiny_model, tiny_tokenizer


@pytest.fixture
def corpus(tmp_path):
    return lp.ProgramCorpus.load(write_lines(tmp_path / "corpus.jsonl", program_lines(tasks=7)))


def recorder(seed=0, **options):
    return lp.ActivationRecorder(tiny_model(seed=seed), tiny_tokenizer(text=""), **options)


@pytest.mark.parametrize("wrapped", [False, True])
def test_readouts_match_plain_hooks(corpus, wrapped):
    """The tokenizer has a token a character, with or without special tokens around them."""
    model, tokenizer = tiny_model(), tiny_tokenizer(text="")
    if wrapped:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            "<|start|> $A <|end|>", special_tokens=[("<|start|>", 0), ("<|end|>", 1)]
        )
    embeddings = lp.ActivationRecorder(model, tokenizer).embed(corpus)

    assert embeddings.layers == (0, 1, 2, 3, 4)
    for row in (0, 1, 41):
        program = corpus[row]
        states = reference(model, tokenizer(build_prompt(program).text)["input_ids"])
        text = states[:, 1:-1] if wrapped else states
        size, returned = len(program.source), len(program.source.rstrip(";\n}"))
        mean = text[:, 0 if wrapped else 1 : size].mean(1)
        expected = torch.stack([mean, text[:, size - 1], text[:, returned - 1], text[:, -1]])
        assert embeddings.keys[row] == program.key
        assert_close(embeddings.activations[row], expected)


def test_resumes_after_an_interruption(corpus, tmp_path):
    model, folder = tiny_model(), tmp_path / "embeddings"
    interrupted = lp.ActivationRecorder(model, tiny_tokenizer(text=""))

    def stop_once_something_is_saved(*_):
        if any(folder.glob("*.safetensors")):
            raise KeyboardInterrupt

    hook = model.get_input_embeddings().register_forward_pre_hook(stop_once_something_is_saved)
    with pytest.raises(KeyboardInterrupt):
        embed(interrupted, corpus, folder)
    hook.remove()
    with pytest.raises(ValueError, match="holds 5 of its 7 tasks"):
        Embeddings.load(folder)
    assert len(Embeddings.load(folder, partial=True)) == 30

    resumed = embed(interrupted, corpus, folder)
    tokens = count_tokens(model)
    assert torch.equal(embed(interrupted, corpus, folder).activations, resumed.activations)
    assert tokens == [8]  # those of its origin
    assert torch.equal(Embeddings.load(folder).activations, resumed.activations)
    assert_close(resumed.activations, embed(recorder(), corpus).activations)


def test_an_edited_or_reordered_corpus_never_gets_stale_rows(corpus, tmp_path):
    embed(recorder(), corpus, tmp_path / "embeddings")
    lines = sorted(program_lines(tasks=7), key=lambda line: line["language"])
    lines[0]["source"] = "function add(n) { return 99; }"
    edited = lp.ProgramCorpus.load(write_lines(tmp_path / "edited.jsonl", lines))

    embeddings = embed(recorder(), edited, tmp_path / "embeddings")

    assert len(list((tmp_path / "embeddings").glob("*.safetensors"))) == 7 + 1
    assert embeddings.keys == [program.key for program in edited]
    assert_close(embeddings.activations, embed(recorder(), edited).activations)


def test_refuses_a_folder_of_other_embeddings(corpus, tmp_path):
    folder = tmp_path / "embeddings"
    saved = embed(recorder(), corpus, folder)
    with pytest.raises(ValueError, match="model_fingerprint is"):
        embed(recorder(seed=1), corpus, folder)
    with pytest.raises(ValueError, match=r"layers is \[0, 1, 2, 3, 4\] there, but \[2\] here"):
        embed(recorder(layers=[2]), corpus, folder)
    with pytest.raises(ValueError, match="template is"):
        embed(recorder(), corpus, folder, template="{source}")
    assert torch.equal(Embeddings.load(folder).activations, saved.activations)


def test_names_a_damaged_file_and_a_newer_format(corpus, tmp_path):
    embed(recorder(), corpus, tmp_path)
    damaged = next(tmp_path.glob("*.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{damaged.name}, of task 'task.', is damaged"):
        Embeddings.load(tmp_path)
    manifest = tmp_path / "embeddings.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": "9"}))
    with pytest.raises(ValueError, match="Upgrade latentprog"):
        Embeddings.load(tmp_path)


def test_names_a_program_that_is_too_long(corpus):
    short = lp.ActivationRecorder(tiny_model(max_position_embeddings=20), tiny_tokenizer())
    with pytest.raises(ValueError, match=r"task0 / 0 / 0 / \w+ has \d+ tokens"):
        embed(short, corpus)


def test_the_grid_has_nan_for_missing_programs():
    keys = [("t", "b", "x", "go"), ("t", "a", "y", "c"), ("u", "a", "x", "c")]
    grid = Embeddings(torch.arange(3.0).view(3, 1, 1, 1), keys, [5], ["mean"]).grid(5)
    assert grid.shape == (2, 2, 1, 2, 1)
    assert grid.nan_to_num(-1).flatten().tolist() == [0, -1, -1, 1, -1, 2, -1, -1]


def test_opens_version_1():
    embeddings = Embeddings.load(Path(__file__).parents[1] / "fixtures" / "embeddings-v1")
    assert embeddings.activations.shape == (6, 4, 1, 32)
    assert (embeddings.layers, embeddings.n_blocks) == ((2,), 4)
    assert embeddings.keys[2] == ("task0", "0", "0", "rust")
    assert embeddings.prompts[2].endswith("solve(3) // =>")


@pytest.mark.parametrize(
    ("keys", "layers", "message"),
    [
        ([("sort", "merge", "rust")], [1, 2], "task, algorithm, implementation, language"),
        (["sort"], [1, 2], "task, algorithm, implementation, language"),
        ([("sort", "merge", 1, "rust")], [1, 1], "repeated"),
    ],
)
def test_activations_from_elsewhere_need_four_labels_and_distinct_layers(keys, layers, message):
    with pytest.raises(ValueError, match=message):
        Embeddings(torch.zeros(1, 4, 2, 8), keys, layers)
