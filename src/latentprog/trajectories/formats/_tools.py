"""The schemas of the tools that a model was offered."""

from collections.abc import Iterable
from typing import Any

from latentprog.trajectories.formats._parts import decoded, without_nulls


def tools_of(stored: Any) -> list[dict[str, Any]]:
    """A list of schemas, or its JSON text, without the nulls that a table store padded it with."""
    tools = [decoded(tool) for tool in decoded(stored) or ()]
    return without_nulls(tools) if any(map(_is_padded, tools)) else tools


def as_functions(tools: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Bare schemas in the wrapper of OpenAI's chat API, which chat templates expect."""
    return [
        tool
        if "function" in tool or "name" not in tool
        else {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        for tool in tools
    ]


def _is_padded(tool: dict[str, Any]) -> bool:
    """Null can be a default, but never a parameter's whole schema, or one of its keywords."""
    function = tool.get("function") or tool
    schema = function.get("parameters") or function.get("input_schema")
    parameters = (schema.get("properties") if isinstance(schema, dict) else None) or {}
    return any(
        each is None
        or (isinstance(each, dict) and None in (each.get("enum", 0), each.get("items", 0)))
        for each in parameters.values()
    )
