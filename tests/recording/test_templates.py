import json
import random
import warnings

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

from latentprog.recording import ActivationRecorder
from latentprog.recording.templates import TemplateRendering, amends_replies, locate
from latentprog.recording.tokenizing import NOTHING, Codec
from latentprog.trajectories import Message, ToolCall, Trajectory, TrajectoryDataset
from tests.recording.tiny import TEMPLATE, tiny_model, tiny_run, tiny_tokenizer

CUE = "{% if add_generation_prompt %}<|start|>assistant\n"
CALLS = "{% for call in m.tool_calls %}"


def turns(run, template=TEMPLATE, special=(), **options):
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(list(special), special_tokens=True)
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


LS = ToolCall("bash", {"command": "ls é"}, id="c")
CALL = '<call>{"name": "bash", "arguments": {"command": "ls é"}}</call>'
THINK = TEMPLATE[TEMPLATE.index("{% if m.reasoning") : TEMPLATE.index("{{ m.content")]
TOOL = {"type": "function", "function": {"name": "workbench"}}


def calling_run(content="Look.", reasoning=True):
    messages = [Message("user", "Go")]
    for n in "12":
        messages.append(Message("assistant", content, f"Hm{n}." if reasoning else None, (LS,)))
        messages.append(Message("tool", "README", tool_call_id="c"))
    last = Message("assistant", "Done.", "So." if reasoning else None)
    return Trajectory("run", messages=[*messages, last])


def replies(*args, **kwargs):
    return [reply for _, reply in turns(*args, **kwargs)]


def amends(template, special=()):
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return amends_replies(Codec(tokenizer), None, {})


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
@pytest.mark.parametrize("content", ["Look.", "", "think", "</think>"])
def test_a_thought_that_the_prompt_closed_is_not_closed_again(special, content):
    template = TEMPLATE.replace(CUE, CUE + "<think></think>")
    template = template.replace(THINK, "{{ '</think>' if m.role == 'assistant' }}")
    found = replies(calling_run(content, reasoning=False), template, special)
    assert found == [f"{content}{CALL}<|end|>"] * 2 + ["Done.<|end|>"]
    assert amends(template, special)


@pytest.mark.parametrize("gap", ["", "\n"])
def test_the_next_roles_marker_ends_a_turn_that_has_no_end_token(gap):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        + CALLS
        + "<call>{{ call.function | tojson }}</call>{% endfor %}{{ gap }}{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    ).replace("{{ gap }}", f"{{{{ {gap!r} }}}}")
    run, markers = calling_run(reasoning=False), ("<|user|>", "<|tool|>", "</call>")
    found = turns(run, template, markers)
    assert [r for _, r in found] == [f"Look.{CALL}{gap}<|tool|>"] * 2 + [f"Done.{gap}<|user|>"]
    assert found[1][0].startswith("".join(found[0]))
    assert amends(template, markers)
    # Plain text, such as a base model's "user:", is nothing that a server stops on.
    assert replies(run, template)[-1] == "Done."
    assert not any(map(amends, (template, TEMPLATE, None)))


@pytest.mark.parametrize("call", ["'' + call.function.arguments", "call.function.arguments"])
def test_a_template_that_wants_arguments_as_text_gets_json(call):
    template = TEMPLATE.replace("call.function | tojson", f"call.function.name }}}} {{{{ {call}")
    found = replies(calling_run(reasoning=False), template)
    assert found[1] == 'Look.<call>bash {"command": "ls é"}</call><|end|>'
    assert amends(template) == ("+" not in call)


def test_a_template_that_writes_content_only_beside_its_first_call():
    template = TEMPLATE.replace(
        "m.content | trim", "m.content if loop.index < 3 or not m.tool_calls"
    )
    assert replies(calling_run(), template)[1] == f"<think>Hm2.</think>Look.{CALL}<|end|>"


CUTS = "m.content.split('</think>')[-1]"
THOUGHTS = {
    "as parts": {
        THINK: "",
        "{{ m.content | trim }}": "{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text or '<think>' + p.thinking + '</think>' }}{% endfor %}"
        "{% endif %}",
    },
    "only with calls": {"(not forget or loop.last)": "m.tool_calls"},
    "only with calls, else empty": {
        THINK: "{% if m.role == 'assistant' %}<think>{{ m.reasoning if m.tool_calls }}</think>"
        "{% endif %}"
    },
    "cut from the content": {THINK: "", "m.content | trim": CUTS},
    "opened by the prompt": {THINK: "", CUE: CUE + "<think>"},
    "under another option": {
        THINK: "{{ '</think>' if m.role == 'assistant' }}",
        CUE: CUE + "{{ '<think>' if thinking else '</think>' }}",
    },
}


@pytest.mark.parametrize("changes", THOUGHTS.values(), ids=THOUGHTS)
@pytest.mark.parametrize("content", ["Look.", ""])
def test_reasoning_is_written_wherever_the_template_shows_its_place(changes, content):
    template = TEMPLATE
    for old, new in changes.items():
        assert old in template
        template = template.replace(old, new)
    found = turns(calling_run(content), template, ("<think>", "</think>"))
    assert [(prompt + reply).rpartition("assistant\n")[2] for prompt, reply in found] == [
        f"<think>Hm1.</think>{content}{CALL}<|end|>",
        f"<think>Hm2.</think>{content}{CALL}<|end|>",
        "<think>So.</think>Done.<|end|>",
    ]


@pytest.mark.parametrize(
    ("channel", "between"),
    [
        ("", "\n\n"),
        (
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>commentary<|message|>",
        ),
    ],
)
def test_content_follows_the_reasoning_where_a_call_may_have_only_one(channel, between):
    refusal = "{{ raise_exception('only one') if m.tool_calls and m.content and m.thinking }}"
    thought = f"{{{{ {channel!r} + m.thinking if m.thinking }}}}"
    run = calling_run()
    (_, first), (prompt, _), _ = turns(run, TEMPLATE.replace(THINK, refusal + thought))
    assert first == f"{channel}Hm1.{between}Look.{CALL}<|end|>"
    assert first in prompt
    assert [first[at.start : at.stop] for at in locate(run.messages[1], first)] == ["Hm1.", "Look."]


def warned(runs, template):
    codec = Codec(tiny_tokenizer(template))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for run in runs:
            list(TemplateRendering(codec, run.contents, None, {}).turns())
    return [str(warning.message) for warning in caught]


def test_missing_tool_definitions_are_reported_once():
    run = tiny_run(calls=True).replace(tools=[TOOL])
    [warning] = warned([run, run], TEMPLATE)
    assert "drops the definitions of the tools ['workbench']" in warning
    assert not warned([run], "{{ tools | tojson }}" + TEMPLATE)


@pytest.mark.parametrize("role", ["system", "user"])
def test_a_missing_message_is_reported_even_if_its_words_are_elsewhere(role):
    said = [("system", "Be brief."), ("user", "Be brief."), ("assistant", "A"), (role, "Be brief.")]
    run = Trajectory("run", messages=[Message(*each) for each in (*said, ("assistant", "B"))])
    skipping = TEMPLATE.replace("{{ m.content | trim }}", "{{ m.content if loop.index != 4 }}")
    [warning] = warned([run, run], skipping)
    assert f"{role} message 'Be brief.', so it is missing from the context of step 1" in warning
    assert not warned([run], TEMPLATE)


def test_a_message_that_is_forgotten_later_is_not_reported():
    forgetful = TEMPLATE.replace("m in messages", "m in messages[-3:]")
    assert not warned([tiny_run(n_steps=6)], forgetful)


@pytest.mark.parametrize("system", [[], [Message("system", "Hi.")]])
def test_a_run_may_start_with_an_assistant_turn(system):
    run = Trajectory("run", messages=[*system, *tiny_run(n_steps=40).messages[2:]])
    start = "<|start|>system\nHi.<|end|>\n" * len(system)
    found = turns(run)
    assert found[0] == (f"{start}<|start|>assistant\n", "run tries fix 0: return x + 0<|end|>")
    assert found[-1][0].startswith("".join(found[-2]))
    strict = "{{ raise_exception('no') if 'user' not in messages | map(attribute='role') }}"
    with pytest.warns(UserWarning, match="starts with an assistant turn"):
        prompt, reply = turns(run, strict + TEMPLATE)[0]
    assert (prompt, reply) == (f"{start}<|start|>user\n<|end|>\n<|start|>assistant\n", found[0][1])


CASE_ROWS = {
    "closes-think-twice": None,
    "stops-on-next-role": None,
    "wants-string-arguments": None,
    "wants-thinking-parts": None,
    "content-or-thinking": "Open the file first.",
    "reasoning-only-with-calls": "<think>That was the fault.</think>Use two slashes.<|end|>",
    "ignores-tools": "definitions of the tools",
    "skips-later-system": "One attempt is left.",
}


@pytest.mark.parametrize(("name", "words"), CASE_ROWS.items())
def test_the_shared_cases_are_recorded(shared, tmp_path, name, words):
    case = shared / "cases/templates" / name
    expected = {} if words else json.loads((case / "expected.json").read_text())
    tokenizer = tiny_tokenizer((case / "template.jinja").read_text())
    tokenizer.add_tokens(expected.get("special_tokens", []), special_tokens=True)
    [run] = runs = TrajectoryDataset.load(case / "rows.jsonl", progress=False)
    recorder = ActivationRecorder(tiny_model(), tokenizer, layers=[1])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        store = recorder.record(runs, tmp_path, stride=1, progress=False)
    rows = list(zip(store.steps(run.id).tolist(), store.row_texts(run.id), strict=True))
    if words:
        assert words in "".join(text for _, text in rows) + "".join(str(w.message) for w in caught)
    else:
        assert "".join(text for step, text in rows if step == 0) == expected["step_0_rows"]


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
