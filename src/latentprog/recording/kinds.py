"""Whether each token of a reply is reasoning, content or an action."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, get_args

import numpy as np
from jaxtyping import Int8

from latentprog.recording.templates import locate
from latentprog.recording.tokenizing import Tokenized
from latentprog.trajectories import Message

Kind = Literal["reasoning", "content", "action"]
KINDS: tuple[Kind, ...] = get_args(Kind)
"""Stores hold a kind as its place here."""
REASONING, CONTENT, ACTION = range(len(KINDS))

_CLOSING_TAG = re.compile(r"\s*(<[^<>\s]+>|\[/\w+\])?\s*")
_THOUGHT = re.compile(r".*?(</think>|\[/THINK\])\s*|\s*(<think>|\[THINK\]).*", re.DOTALL)
_FENCE = re.compile(r"```.*?(\n```|\Z)", re.DOTALL)
_COMMAND = re.compile(
    r"```(\w*bash\w*|sh|shell)\s.*?(\n```|\Z)"
    r"|<(?P<tag>tool_call|function|\w*bash\w*)[=>].*?(</(?P=tag)>|\Z)",
    re.DOTALL,
)
_OPENING = re.compile(r"(```\w*|<\w+>)\s*\Z")
_CLOSING = re.compile(r"\s*(```|</\w+>)|")


def token_kinds(message: Message | None, reply: Tokenized) -> Int8[np.ndarray, " token"]:
    """Markup goes with what it encloses, and the end of the turn with what precedes it.

    A run that kept only token ids has no `message`, and is read by its tags and fences alone.
    """
    text = reply.text
    thought, content = locate(message, text) if message else (None, None)
    closing = _CLOSING_TAG.match(text, thought.stop) if thought else _THOUGHT.match(text)
    start = closing.end() if closing else 0
    characters = np.full(len(text) + 1, CONTENT, np.int8)
    characters[:start] = REASONING
    for first, end in _actions(message, text, start, content):
        characters[first:end] = ACTION
    # Whitespace between the parts, and after the last, belongs to the one before it.
    for gap in re.finditer(r"(?<=\S)\s+(?=<[^<>\s]+>\Z|\Z)", text):
        characters[gap.start() : gap.end()] = characters[gap.start() - 1]
    ends = (reply.offsets - [0, 1]).clip(0, len(text))
    kinds: np.ndarray = characters[ends].max(axis=1)
    if len(kinds) > 1 and (not content or ends[-1, 0] >= content.stop):
        kinds[-1] = kinds[-2]
    return kinds


def kind_numbers(kinds: str | Iterable[str], what: str) -> Int8[np.ndarray, " n"]:
    """The places of some names in `KINDS`."""
    names = [kinds] if isinstance(kinds, str) else list(kinds)
    if unknown := [name for name in names if name not in KINDS]:
        raise ValueError(f"{what} must be among {KINDS}, not {unknown[0]!r}.")
    return np.array([KINDS.index(name) for name in names], np.int8)


def _actions(
    message: Message | None, text: str, start: int, content: range | None
) -> Iterator[tuple[int, int]]:
    """The characters of the calls and commands in a reply, whose reasoning ends at `start`."""
    calls = message.tool_calls if message else ()
    if names := [call.name for call in calls if not call.inline]:
        if content is None:  # The call then begins at the tag before its name.
            at = text.find(names[0], start)
            start = max(start, text.rfind("<", 0, at), text.rfind("[", 0, at))
        around = [(start, content.start), (content.stop, None)] if content else [(start, None)]
        yield from (
            (first, len(text) if end is None else end)
            for first, end in around
            if any(name in text[first:end] for name in names)
        )
        return
    commands = [call.command or str(call.arguments) for call in calls]
    if calls and all(command in text[start:] for command in commands):
        for command in commands:
            # A reply may also mention its command, so one inside a fence or a tag comes first.
            found = [
                _enclosed(text, m) for m in re.compile(re.escape(command)).finditer(text, start)
            ]
            yield max(reversed(found), key=lambda span: span[1] - span[0])
    else:
        # An agent may make its command from a fenced program.
        yield from (m.span() for m in (_FENCE if calls else _COMMAND).finditer(text, start))


def _enclosed(text: str, command: re.Match[str]) -> tuple[int, int]:
    opening = _OPENING.search(text, max(command.start() - 80, 0), command.start())
    closing = _CLOSING.match(text, command.end())
    return (opening.start(), closing.end()) if opening and closing else command.span()
