"""What all the runs of a store have in common, kept in its `store.json`."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel

from latentprog._files import StoredFormat, read_json, write_text
from latentprog._provenance import check_resumable
from latentprog._sites import Site

STORE_FORMAT = StoredFormat("latentprog.activations", 1)
SETTINGS_FILE = "store.json"
# What a store that lacks an option was recorded with. Each new option of `record` goes here.
OPTION_DEFAULTS = {
    "tokens": "auto",
    "visible_only": False,
    "drop_reasoning": False,
    "pool": None,
    "logprobs": False,
}


class StoreSettings(BaseModel, frozen=True, extra="forbid"):
    """What all the runs of a store have in common. None means not known.

    Attributes:
        model: The model's name or folder.
        revision: Its commit on the Hub.
        model_fingerprint: A digest of its weights: `ResidualStream.fingerprint`.
        tokenizer: The tokenizer's name or folder.
        vocabulary_hash: A digest of its vocabulary.
        layers: Sorted.
        site: Where in each of them the rows were read. A store that does not say holds "residual".
        width: Of a row.
        dtype: Of the rows, such as "bfloat16".
        stride: Every how many generated tokens a row was taken.
        options: The recorder's other choices that decide which rows there are, and their values.
    """

    model: str | None = None
    revision: str | None = None
    model_fingerprint: str | None = None
    tokenizer: str | None = None
    vocabulary_hash: str | None = None
    layers: tuple[int, ...] | None = None
    site: Site | None = None
    width: int | None = None
    dtype: str | None = None
    stride: int | None = None
    options: dict[str, Any] | None = None

    def known(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}

    def check_agrees(self, asked: "StoreSettings", folder: Path) -> None:
        """Refuse settings that contradict these. A field that either leaves unknown cannot."""
        shared = self.known().keys() & asked.known().keys()
        held, wanted = (side.model_dump(include=shared) for side in (self, asked))
        for side in (held, wanted):
            side |= side.pop("options", {})
        check_resumable(held, wanted, f"The store at {folder} does not match", OPTION_DEFAULTS)


def read_settings(folder: Path) -> StoreSettings:
    path = folder / SETTINGS_FILE
    if not folder.exists():
        raise FileNotFoundError(f"{folder} is not an activation store: there is no such folder.")
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not an activation store: it has no {SETTINGS_FILE}.")
    stored = read_json(path, STORE_FORMAT)
    try:
        settings = StoreSettings.model_validate(stored.get("settings"))
    except ValueError as error:
        raise ValueError(f"Cannot read the store's settings in {path}: {error}") from error
    return settings.model_copy(update={"site": settings.site or "residual"})


def merge_settings(folder: Path, asked: StoreSettings) -> StoreSettings:
    """Write what the store did not know yet, and refuse what contradicts it."""
    path = folder / SETTINGS_FILE
    with FileLock(folder / "locks" / "settings"):
        held = read_settings(folder) if path.exists() else None
        if held:
            held.check_agrees(asked, folder)
        merged = asked.model_copy(update=held.known() if held else {})
        if merged != held:
            stored = STORE_FORMAT.tag | {"settings": merged.model_dump()}
            write_text(path, json.dumps(stored, indent=2) + "\n")
    return merged
