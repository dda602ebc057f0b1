import random

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

from latentprog.recording.templates import TemplateRendering
from latentprog.recording.tokenizing import NOTHING, Codec
from latentprog.trajectories import Message, ToolCall, Trajectory
from tests.recording.tiny import TEMPLATE, tiny_run, tiny_tokenizer

CUE = "{% if add_generation_prompt %}<|start|>assistant\n"
CALLS = "{% for call in m.tool_calls %}"


def turns(run, template=TEMPLATE, **options):
    tokenizer = tiny_tokenizer(template)
    rendering = TemplateRendering(Codec(tokenizer), run.contents, None, options)
    pairs = list(rendering.turns())
    assert all(tokenizer.decode(reply.ids) == reply.text for _, reply in pairs)
    return [(tokenizer.decode(prompt), reply.text) for prompt, reply in pairs]


def one_step(*args, **kwargs):
    return Trajectory(
        "run", messages=[Message("user", "Go"), Message("assistant", *args, **kwargs)]
    )


def metaspace_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    specials = ["<|start|>", AddedToken("<|end|>", lstrip=True, rstrip=True, normalized=False)]
    trainer = trainers.BpeTrainer(special_tokens=specials, show_progress=False)
    backend.train_from_iterator(["the fix <|\n\n é🙂 x"], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("make", [tiny_tokenizer, metaspace_tokenizer])
def test_encoding_from_an_earlier_text_equals_encoding_afresh(make):
    tokenizer, rng = make(), random.Random(0)
    codec, latest = Codec(tokenizer), NOTHING
    pieces = ["<|start|>", "<|end|>", "<|", "\n", "\n\n", " ", "the", " fix", "x", "é", "🙂"]
    for _ in range(300):
        kept = latest.text[: max(0, len(latest.text) - rng.randrange(30))]
        latest = codec.encode(kept + "".join(rng.choices(pieces, k=5)), latest)
        afresh = tokenizer(latest.text, add_special_tokens=False, return_offsets_mapping=True)
        assert latest.ids.tolist() == afresh["input_ids"]
        assert latest.offsets.tolist() == [list(pair) for pair in afresh["offset_mapping"]]


def test_tokenizing_a_long_run_is_not_quadratic():
    lengths = []

    class Counting(transformers.PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            lengths.append(len(text))
            return super().__call__(text, **options)

    backend = tiny_tokenizer().backend_tokenizer
    codec = Codec(Counting(tokenizer_object=backend, chat_template=TEMPLATE))
    run = tiny_run(n_steps=60, reasoning=True)
    *_, (prompt, _) = TemplateRendering(codec, run.contents, None, {"forget": True}).turns()
    assert sum(lengths) < 4 * len(backend.decode(prompt.tolist(), False))


def test_a_reply_has_its_reasoning_calls_and_end_token_but_no_header():
    call = ToolCall("bash", {"command": "ls"})
    assert turns(one_step("Look.", "Hm.", (call,))) == [
        (
            "<|start|>user\nGo<|end|>\n<|start|>assistant\n",
            '<think>Hm.</think>Look.<call>{"name": "bash", "arguments": {"command": "ls"}}</call>'
            "<|end|>",
        )
    ]


@pytest.mark.parametrize(
    ("content", "reply"),
    [("\n\n Look.\n", "Look.<|end|>"), ("", "<|end|>"), ("a<|end|>\nb", "a<|end|>\nb<|end|>")],
)
def test_trimmed_empty_and_self_quoting_replies_are_found(content, reply):
    assert turns(one_step(content))[0][1] == reply


def test_a_reply_never_takes_over_the_prompts_last_token():
    untrimmed = TEMPLATE.replace(" | trim", "")
    ((prompt, reply),) = turns(one_step("\n\n    return"), untrimmed)
    assert prompt.endswith("assistant\n")
    assert reply == "\n\n    return<|end|>"


def test_an_inline_call_is_not_rendered_twice():
    call = ToolCall("bash", {"command": "ls"}, inline=True)
    assert turns(one_step("`ls`", None, (call,)))[0][1] == "`ls`<|end|>"


def test_a_generation_prompt_that_opens_the_thought():
    template = TEMPLATE.replace(CUE, CUE + "<think>")
    ((prompt, reply),) = turns(one_step("Look.", "Hm."), template)
    assert prompt.endswith("<think>")
    assert reply == "Hm.</think>Look.<|end|>"


def test_a_generation_prompt_with_an_empty_thought_that_turns_omit():
    template = TEMPLATE.replace(CUE, CUE + "{% if not enable_thinking %}<think></think>{% endif %}")
    ((prompt, reply),) = turns(one_step("Look."), template)
    assert prompt.endswith("<think></think>")
    assert reply == "Look.<|end|>"
    assert turns(one_step("<tool>ls"), template)[0][1] == "<tool>ls<|end|>"
    assert turns(one_step("Look.", "Hm."), template)[0][1] == "<think>Hm.</think>Look.<|end|>"
    with pytest.raises(ValueError, match="template_options"):
        turns(one_step("Look.", "Hm."), template, enable_thinking=False)


def test_a_template_that_moves_the_system_prompt_to_the_last_message():
    template = (
        "{% for m in messages[1:] %}<|start|>{% if loop.last and m.role == 'user' %}"
        "{{ messages[0].content }}{% endif %}{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>{% endif %}"
    )
    prompt, reply = turns(tiny_run(n_steps=2), template)[1]
    assert prompt.endswith("You fix code.0 tests failed<|end|><|start|>")
    assert reply == "run tries fix 1: return x + 1<|end|>"


def test_tool_schemas_and_the_name_of_an_answering_tool_reach_the_template():
    template = "{{ tools[0].name }}" + TEMPLATE.replace("{{ m.role }}", "{{ m.role }}{{ m.name }}")
    prompt, _ = turns(tiny_run(calls=True).replace(tools=[{"name": "shell"}]), template)[1]
    assert prompt.startswith("shell")
    assert "toolbash\n0 tests failed" in prompt


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (CALLS, "{% for call in [] %}", "drops the tool call 'bash'.*chat_template="),
        (CALLS, "{% for call in (m.tool_calls or [])[:1] %}", "drops the tool call"),
        ("call.function | tojson", "call.function.name", "drops the tool call"),
        ("m in messages", "m in messages if m.role != 'tool'", "drops a tool's result"),
        ("m.content | trim", "'' if m.tool_calls else m.content", "drops the reply's content"),
        ("{{ m.reasoning_content }}", "", "drops the reasoning.*drop_reasoning=True"),
        (CALLS, CALLS + "{{ raise_exception('no tools') }}", "no tools.*chat_template="),
    ],
)
def test_a_template_that_fails_or_drops_something_is_an_error(old, new, message):
    calls = (ToolCall("bash", {"command": "ls"}), ToolCall("bash", {"command": "pwd"}))
    # The content names the tool and its argument, which must not pass for the call.
    step = Message("assistant", "I give bash a command, then bash another.", "Hm.", calls)
    run = Trajectory("run", messages=[Message("user", "Go"), step, Message("tool", "README"), step])
    assert len(turns(run)) == 2
    with pytest.raises(ValueError, match=message):
        turns(run, TEMPLATE.replace(old, new))


LAST_USER = """{% set ns = namespace(last=0) %}\
{% for m in messages if true %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}\
{% endfor %}"""
LONG_TEMPLATES = {
    "plain": (TEMPLATE, True),
    "forgets at once": ("{% set forget = true %}" + TEMPLATE, True),
    "forgets when a user speaks": (
        LAST_USER + TEMPLATE.replace("not forget or loop.last", "loop.index > ns.last"),
        True,
    ),
    "numbers its turns": (
        TEMPLATE.replace("{{ m.role }}", "{{ m.role }}{{ loop.index if m.role == 'tool' }}"),
        False,
    ),
    "forgets far back": (TEMPLATE.replace("not forget or loop.last", "loop.revindex < 30"), False),
    "counts at the top": ("{{ messages | length // 90 }}" + TEMPLATE, False),
}


def long_run(n_steps, rng):
    messages = [Message("user", "Go")]
    for step in range(n_steps):
        reasoning = f"why {step}" if rng.random() < 0.7 else None
        messages.append(Message("assistant", f"do {step}", reasoning))
        messages.append(Message("user" if rng.random() < 0.1 else "tool", f"got {step}"))
    return Trajectory("run", messages=messages)


@pytest.mark.parametrize(("template", "is_local"), LONG_TEMPLATES.values(), ids=LONG_TEMPLATES)
def test_a_long_run_is_rendered_exactly_and_in_linear_time(template, is_local):
    def rendered(n_steps):
        contents = long_run(n_steps, random.Random(n_steps)).contents
        rendering = TemplateRendering(Codec(tiny_tokenizer(template)), contents, None, {})
        lengths, render = [], rendering._render
        rendering._render = lambda chat, **k: (lengths.append(len(chat)), render(chat, **k))[1]
        return rendering, list(rendering._texts()), sum(lengths)

    rendering, texts, work = rendered(150)
    assert texts == [rendering._turn(rendering.chat[:i], n) for n, i in enumerate(rendering.steps)]
    if is_local:
        assert rendered(1500)[2] < 12 * work


@pytest.mark.parametrize("make", [tiny_tokenizer, metaspace_tokenizer])
def test_the_tokens_before_a_limit_are_those_of_the_whole_text(make):
    tokenizer, rng = make(), random.Random(0)
    codec = Codec(tokenizer)
    for _ in range(20):
        text = "".join(rng.choices(["<|end|>", "\n\n", " ", "the", " fix", "é", "🙂"], k=9000))
        limit, earlier = rng.randrange(1, 2000), codec.encode(text[: rng.randrange(3000)])
        ids = codec.encode(text, earlier, limit).ids
        assert limit < len(ids) < 4 * (limit + 3000)
        assert ids[:limit].tolist() == tokenizer.encode(text, add_special_tokens=False)[:limit]
