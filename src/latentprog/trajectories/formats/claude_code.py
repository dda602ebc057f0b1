"""Claude Code's session logs, in `~/.claude/projects`, and its `stream-json` output."""

from typing import Any

from latentprog.trajectories.formats._conversation import Conversation, Reply
from latentprog.trajectories.formats._omitted import counts_omissions, omit
from latentprog.trajectories.formats._parts import optional_text, text_of, thought_of
from latentprog.trajectories.formats._shells import returncode_in
from latentprog.trajectories.messages import Message
from latentprog.trajectories.trajectory import Trajectory

NAME = "claude-code"

# A log may open with any of many kinds of bookkeeping, each of which has one of these.
_MARKS = frozenset({"sessionId", "session_id", "parentUuid", "leafUuid", "messageId"})
# With one of these, "no error" does not mean that the command returned 0.
_NOT_ZERO = ("interrupted", "backgroundTaskId", "returnCodeInterpretation")

Line = dict[str, Any]


def matches(data: Any) -> bool:
    line = data[0] if isinstance(data, list) and data else None
    if not isinstance(line, dict) or "type" not in line or "role" in line:
        return False
    return not _MARKS.isdisjoint(line)


@counts_omissions
def to_trajectory(lines: list[Line], *, id: str) -> Trajectory | None:
    """Lines that share a message id are one step. A subagent's own file is a run too."""
    spoken = [line for line in lines if line.get("type") in ("user", "assistant")]
    spoken = [line for line in spoken if isinstance(line.get("message"), dict)]
    if not spoken:
        return None
    first = next((line for line in spoken if not _is_subagents(line)), spoken[0])
    is_subagent, log = _is_subagents(first), _Log()
    for line in lines:
        if is_subagent or not _is_subagents(line):
            log.add(line)
        elif "message" in line:
            omit("messages of subagents")
    return Trajectory(
        id,
        messages=log.messages(),
        model=optional_text(log.model),
        exit_status=optional_text(log.exit_status),
        metadata=log.metadata(
            format=NAME,
            session_id=first.get("sessionId") or first.get("session_id"),
            cwd=first.get("cwd") or lines[0].get("cwd"),
            subagent=is_subagent,
        ),
    )


def _is_subagents(line: Line) -> bool:
    return bool(line.get("isSidechain") or line.get("parent_tool_use_id"))


class _Log(Conversation):
    """The conversation as it stood at the end, without the branches that the user left."""

    def __init__(self) -> None:
        super().__init__()
        self.model: str | None = None
        self.exit_status: str | None = None
        self._reply: Reply | None = None
        self._reply_id: str | None = None
        self._seen: set[str] = set()
        self._prompts: dict[str | None, int] = {}  # where each lies in `entries`, by its parent

    def add(self, line: Line) -> None:
        kind, uuid = line.get("type"), line.get("uuid")
        if uuid in self._seen:  # a resumed session writes some lines again
            return
        if kind == "assistant":
            self._add_reply(line["message"], line)
        elif kind == "user":
            self._add_user(line["message"].get("content"), line)
        elif kind == "attachment":
            self._add_attachment(line)
        elif kind == "result":
            self.exit_status = line.get("subtype")
        elif line.get("subtype") == "compact_boundary":
            self.compact()
        elif isinstance(line.get("message"), dict):
            omit(f"{kind} lines")
        if uuid:
            self._seen.add(uuid)

    def _add_reply(self, message: dict[str, Any], line: Line) -> None:
        model = message.get("model")
        if model == "<synthetic>":  # Claude Code's own words. No model sees its API errors.
            omit("replies that the harness made up", not line.get("isApiErrorMessage"))
            return
        self.model = self.model or model
        # Results may come between the lines of a reply, so only its id holds it together.
        reply, id = self._reply, message.get("id")
        if reply is None or id != self._reply_id or not (id or self.entries[-1] is reply):
            reply = self._reply = self.new_reply()
            self._reply_id = id
        for part in _parts(message.get("content")):
            kind = part.get("type")
            if kind == "tool_use":
                if all(call.id != part["id"] for call in reply.calls):
                    self.add_call(reply, part["name"], part.get("input"), part["id"])
            elif kind in ("thinking", "redacted_thinking"):
                if (thought := thought_of(part)) and thought not in reply.thoughts:
                    reply.thoughts.append(thought)
            elif (text := text_of([part])) != reply.content:
                reply.content += text

    def _add_user(self, content: Any, line: Line) -> None:
        parts = _parts(content)
        said = [part for part in parts if part.get("type") != "tool_result"]
        if len(said) < len(parts):
            for part in parts:
                if part.get("type") == "tool_result":
                    self._add_tool_result(
                        part, line.get("toolUseResult") or line.get("tool_use_result")
                    )
        elif not line.get("isMeta"):
            self._reply = None
            self._branch(line.get("parentUuid"))
        if said:
            self.entries.append(Message("user", text_of(said)))

    def _add_tool_result(self, part: dict[str, Any], details: Any) -> None:
        output, is_error = text_of(part.get("content")), part.get("is_error")
        if call := self.add_result(part["tool_use_id"], output):
            call.is_error = bool(is_error)
            if call.name == "Bash" and is_error:
                call.returncode = returncode_in(output, call.name)
            elif call.name == "Bash" and is_error is False:
                is_open = isinstance(details, dict) and any(map(details.get, _NOT_ZERO))
                call.returncode = None if is_open else 0

    def _add_attachment(self, line: Line) -> None:
        """Reminders and files. Only recent releases store the text that the model was shown."""
        attachment = line["attachment"]
        if rendered := line.get("rendered"):
            self.entries += [Message("user", text_of(each["content"])) for each in rendered]
        elif attachment.get("type") == "queued_command":
            self.entries.append(Message("user", text_of(attachment.get("prompt"))))
        else:
            omit("attachments")

    def _branch(self, parent: str | None) -> None:
        """A second prompt with the same parent takes the place of the first, and of its sequel."""
        if parent in self._prompts:
            self.rewind(length := self._prompts[parent])
            self._prompts = {other: at for other, at in self._prompts.items() if at < length}
        if parent:
            self._prompts[parent] = len(self.entries)


def _parts(content: Any) -> list[dict[str, Any]]:
    return [{"text": content}] if isinstance(content, str) else content or []
