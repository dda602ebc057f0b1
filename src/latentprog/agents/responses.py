"""How each family of models writes a tool call, as templates for transformers' `parse_response`.

Few tokenizers bring a `response_template` of their own.
"""

import re
from typing import Any

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def _template(
    opens: str, closes: str, thought: tuple[str, str] = ("<think>", "</think>"), **call: Any
) -> dict[str, Any]:
    opened = re.escape(thought[0]) + r"\s*"
    calls = {"open_pattern": opens, "close_pattern": closes, "content": "json", "repeats": True}
    return {
        # All that matters of a prompt is whether it has opened the thought.
        "start_anchor_pattern": rf"(?={opened}\Z)|\Z(?<!{opened})",
        "fields": {
            "reasoning_content": {"open": thought[0], "close": thought[1]},
            "tool_calls": calls | {"transform": _NAMED} | call,
            "content": {"repeats": True},
        },
    }


def _tagged(pattern: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


RESPONSE_TEMPLATES = (
    # Granite, Hermes, and Qwen up to 3
    _template(
        "<tool_call>", "</tool_call>", transform={"type": "function", "function": "{content}"}
    ),
    # Qwen3-Coder, Qwen from 3.5, and Nemotron
    _template(
        r"<tool_call>\s*<function=(?P<name>[^>\n]*)>",
        r"</function>\s*</tool_call>",
        **_tagged(r"<parameter=(?P<key>[^>\n]*)>\n?(?P<value>.*?)\n?</parameter>"),
    ),
    # GLM and Laguna
    _template(
        r"<tool_call>\s*(?P<name>[^<\s]*)",
        "</tool_call>",
        **_tagged(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    ),
    # Gemma 4
    _template(
        r"<\|tool_call>call:(?P<name>[^{]*)",
        r"<tool_call\|>",
        ("<|channel>thought", "<channel|>"),
        content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    ),
    # Ministral 3 and Devstral
    _template(
        r"\[TOOL_CALLS\](?P<name>[^\[]*)\[ARGS\]",
        r"(?=\[TOOL_CALLS\])|</s>",
        ("[THINK]", "[/THINK]"),
    ),
)
