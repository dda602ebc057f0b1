"""The parts of mini-swe-agent's loop that this package uses."""

from typing import Any

import latentprog.labeling.mini  # noqa: F401  (first, to silence the banner and name the extra)

# isort: split
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import builtin_config_dir, get_config_from_spec
from minisweagent.exceptions import FormatError, InterruptAgentFlow
from minisweagent.models.utils.actions_text import parse_regex_actions
from minisweagent.models.utils.actions_toolcall import (
    BASH_TOOL,
    format_toolcall_observation_messages,
    parse_toolcall_actions,
)

__all__ = [
    "BASH_TOOL",
    "DefaultAgent",
    "FormatError",
    "InterruptAgentFlow",
    "builtin_config_dir",
    "format_toolcall_observation_messages",
    "get_config_from_spec",
    "parse_regex_actions",
    "parse_toolcall_actions",
]

ChatMessage = dict[str, Any]


def end_of_run(status: str) -> InterruptAgentFlow:
    """The exception that makes the loop end a run with this exit status."""
    extra = {"exit_status": status, "submission": ""}
    return InterruptAgentFlow({"role": "exit", "content": status, "extra": extra})
