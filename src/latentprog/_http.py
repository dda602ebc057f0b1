"""JSON over HTTP, to the model servers that users name."""

import json
import urllib.request
from typing import Any
from urllib.error import HTTPError


class ServerRefusal(ValueError):
    """A server answered, with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[1])


def ask(url: str, body: Any = None, *, api_key: str | None = None, timeout: float = 600) -> Any:
    """GET, or POST a body. A server that does not answer raises an OSError."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    if api_key:
        request.add_unredirected_header("Authorization", f"Bearer {api_key}")
    try:
        with urllib.request.urlopen(request, timeout=timeout) as response:
            return json.load(response)
    except HTTPError as error:
        said = error.read(500).decode(errors="replace")
        raise ServerRefusal(error.code, f"{url} answered {error.code}: {said}") from None


def root_of(url: str) -> str:
    """A server's address without the "/v1" of its OpenAI interface."""
    return url.rstrip("/").removesuffix("/v1")
