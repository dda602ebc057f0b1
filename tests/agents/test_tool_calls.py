"""A tiny random model whose reply prefix holds its calls."""

import json

import pytest

import latentprog as lp
from latentprog.agents import LocalModel, Rewrite
from latentprog.agents.tool_calls import ToolCalling
from tests.agents.test_local_runs import BRIEF, FIX, TASKS, command, generate, local
from tests.recording.tiny import TEMPLATE, tiny_model, tiny_tokenizer

NAME, COMMAND = "{{ call.function.name }}", "{{ call.function.arguments.command }}"
CALL_FORMS = {
    "json": "<tool_call>\n{{ call.function | tojson }}\n</tool_call>",
    "parameters": f"<tool_call>\n<function={NAME}>\n<parameter=command>\n{COMMAND}{{{{ '\\n' }}}}"
    "</parameter>\n</function>\n</tool_call>",
    "keys": f"<tool_call>{NAME}<arg_key>command</arg_key><arg_value>{COMMAND}</arg_value>"
    "</tool_call>",
    "gemma": f'<|tool_call>call:{NAME}{{command:<|"|>{COMMAND}<|"|>}}<tool_call|>',
    "mistral": f"[TOOL_CALLS]{NAME}[ARGS]{{{{ call.function.arguments | tojson }}}}",
}


def template(form="json"):
    calls = TEMPLATE.replace("<call>{{ call.function | tojson }}</call>", CALL_FORMS[form])
    return "{{ tools | tojson }}" + calls.replace(
        "<|end|>", "</s>" if form == "mistral" else "<|end|>"
    )


def call(text, name="bash"):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'command': text}})}\n</tool_call>"
    )


def run_with(prefix, out, chat_template=template(), **options):  # noqa: B008
    model = local(chat_template, reply_prefix=prefix, max_new_tokens=1, **options)
    return model, generate(model, out, actions=BRIEF)[0]


@pytest.mark.parametrize("form", CALL_FORMS)
def test_calls_are_read_back_as_the_template_writes_them(form):
    tokenizer = tiny_tokenizer(template(form))
    commands = ["  cat <<'E' > a\n{\"é\": <b>}\\n\nE\n", "ls"]
    functions = [{"name": "bash", "arguments": {"command": text}} for text in commands]
    turn = {
        "role": "assistant",
        "content": "Look.",
        "tool_calls": [{"function": f} for f in functions],
    }
    reply = tokenizer.apply_chat_template([turn], tokenize=False).partition("assistant\n")[2]
    reply = reply.rstrip().removesuffix("<|end|>").removesuffix("</s>")
    message = ToolCalling(tokenizer, {}).parse("", reply, 0)
    assert message["content"] == "Look."
    read = [json.loads(each["function"]["arguments"])["command"] for each in message["tool_calls"]]
    assert read == commands


def test_calls_run_and_their_run_is_recorded_and_replayed(tmp_path):
    prefix = f"<think>{call('touch no')}</think>Look.{call('touch a; echo hi')}{call('exit 3')}"
    model, run = run_with(prefix, tmp_path / "runs")
    step = run.steps[0]
    assert (step.content, step.reasoning) == ("Look.", call("touch no"))
    made = [(each.command, each.returncode, each.inline) for each in step.tool_calls]
    assert made == [("touch a; echo hi", 0, False), ("exit 3", 3, False)]
    assert [(m.role, m.tool_call_id) for m in step.observations] == [
        ("tool", each.id) for each in step.tool_calls
    ]
    assert "b/a" in run.versions[1].patch
    assert "b/no" not in run.versions[1].patch
    first, second = (model.decode(prompt) for prompt, _ in run.tokens.turns())
    assert first.startswith(json.dumps(run.tools))
    assert f"{prefix}<|end|>\n<|start|>tool\n{step.observations[0].content.strip()}" in second
    recorder = lp.ActivationRecorder(model.model, model.tokenizer, layers=[1])
    store = recorder.record([run], tmp_path / "store", stride=1, progress=False)
    assert store.positions(run.id).tolist() == [len(prompt) for prompt, _ in run.tokens.turns()]
    assert lp.labeling.replay_runs([run], TASKS, progress=False)[0].versions == run.versions


@pytest.mark.parametrize(
    ("prefix", "complaint"),
    [
        ("Hello.", "No tool calls"),
        (f"<think>{call('touch a')}", "No tool calls"),
        (f"<think>{command('touch a')}</think>", "No tool calls"),
        (call("touch a", "python"), "Unknown tool 'python'"),
        (call(["touch", "a"]), "command as a string"),
        ('<tool_call>{"name": "bash", "arguments": {"command": "touch a', "Malformed tool call"),
        ("<tool_call>[1]</tool_call>", "object with a name"),
        ('<tool_call>{"name": "bash"}</tool_call>', "Missing 'command'"),
    ],
)
def test_a_reply_without_a_good_call_is_a_step_that_gets_a_complaint(tmp_path, prefix, complaint):
    _, run = run_with(prefix, tmp_path, stop="")
    assert (run.n_steps, run.edit_steps) == (2, ())
    assert run.steps[0].content.startswith(prefix)
    assert complaint in run.steps[0].output
    assert run.tools


def test_a_call_in_a_thought_that_the_template_opened_does_not_run(tmp_path):
    _, run = run_with(f"{call('touch a')}</think>{call('ls')}", tmp_path, template() + "<think>\n")
    assert [each.command for each in run.steps[0].tool_calls] == ["ls"]


def test_a_fenced_command_still_runs(tmp_path):
    _, run = run_with(command("touch a"), tmp_path)
    assert [(c.command, c.inline) for c in run.steps[0].tool_calls] == [("touch a", True)]


def test_the_tokenizers_own_response_template_is_used(tmp_path):
    tokenizer = tiny_tokenizer()
    with pytest.raises(ValueError, match="response_template"):
        LocalModel(tiny_model(), tokenizer, tool_calls=True)
    calls = {"open": "<call>", "close": "</call>", "content": "json", "repeats": True}
    tokenizer.response_template = {
        "start_anchor": "<|start|>assistant\n",
        "fields": {"tool_calls": calls | {"transform": {"function": "{content}"}}, "content": {}},
    }
    prefix = call("ls").replace("tool_call", "call")
    model = LocalModel(
        tiny_model(vocab_size=len(tokenizer)), tokenizer, reply_prefix=prefix, stop=""
    )
    assert generate(model, tmp_path, actions=BRIEF)[0].steps[0].tool_calls[0].command == "ls"


def test_a_rewrite_is_offered_no_tools(tmp_path):
    model = local(template(), reply_prefix=FIX)
    [run] = generate(model, tmp_path, actions=Rewrite())
    assert (run.tools, run.edit_steps) == ((), (0,))
    assert "bash" not in model.decode(run.tokens.steps[0].added)


def test_a_folder_goes_on_as_it_began(tmp_path):
    def resume(folder, n_rollouts, tool_calls):
        model = local(template(), tool_calls=tool_calls)
        runs = generate(model, tmp_path / folder, actions=BRIEF, n_rollouts=n_rollouts, max_steps=1)
        return [bool(run.tools) for run in runs]

    assert resume("fenced", 1, False) + resume("fenced", 2, None) == [False] * 3
    assert resume("calls", 1, None) + resume("calls", 2, None) == [True] * 3
    for folder, other in (("fenced", True), ("calls", False)):
        with pytest.raises(ValueError, match="tool_calls is"):
            resume(folder, 3, other)
