"""A JSON header and named arrays in one safetensors file, so that one rename saves them all."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any, get_type_hints

import numpy as np
import pandas as pd
from pydantic import BaseModel, TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from latentprog._files import PathLike, StoredFormat, as_path, atomic_path

# The header is a tensor of bytes because safetensors limits the size of its own metadata.
HEADER = "header.json"

Arrays = dict[str, np.ndarray]


def save_bundle(
    path: PathLike, kind: StoredFormat, header: Any, arrays: Mapping[str, np.ndarray]
) -> None:
    """Write a bundle atomically."""
    tensors = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    tensors[HEADER] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with atomic_path(path) as partial:
        partial.write_bytes(save(tensors, kind.tag))


def load_bundle(path: PathLike, kind: StoredFormat) -> tuple[Any, Arrays]:
    """Read a bundle's header and arrays."""
    if (path := as_path(path)).is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name the {kind.name} file itself.")
    if not path.exists():
        raise FileNotFoundError(
            f"There is no {kind.name} file at {path}. Is that where it was saved?"
        )
    try:
        file: Any = safe_open(path, framework="numpy")
        with file:
            kind.check(file.metadata(), path)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return json.loads(arrays.pop(HEADER).tobytes()), arrays
    except (SafetensorError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is damaged, or is not a {kind.name} file: {error}") from error


def with_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    """Arrays under names that keep them apart from others in a bundle."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def pop_prefixed(prefix: str, arrays: Arrays) -> Arrays:
    """Take out what `with_prefix` put in."""
    names = [name for name in arrays if name.startswith(f"{prefix}/")]
    return {name.removeprefix(f"{prefix}/"): arrays.pop(name) for name in names}


def pack_frame(name: str, frame: pd.DataFrame) -> tuple[dict[str, Any], Arrays]:
    """A table as a header entry and arrays. A column of text becomes codes into a list."""
    columns, arrays = {}, {}
    for column in frame.columns:
        values, texts = frame[column], None
        if pd.api.types.is_numeric_dtype(values):
            array = values.to_numpy()
        else:
            array, categories = pd.factorize(values)
            texts = categories.tolist()
        columns[column] = {"dtype": str(values.dtype), "texts": texts}
        arrays[f"{name}/{column}"] = array
    return columns, arrays


def unpack_frame(
    name: str, columns: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """Undo `pack_frame`."""
    frame = {}
    for column, layout in columns.items():
        values = arrays[f"{name}/{column}"]
        if layout["texts"] is not None:
            values = np.array([*layout["texts"], None], dtype=object)[values]
        frame[column] = pd.Series(values).astype(layout["dtype"])
    return pd.DataFrame(frame)


def pack_fields(record: Any, leave_out: Collection[str] = ()) -> tuple[dict[str, Any], Arrays]:
    """A dataclass as a header and arrays, under its fields' names without a leading `_`."""
    header: dict[str, Any] = {}
    arrays: Arrays = {}
    for field in dataclasses.fields(record):
        name, value = field.name.lstrip("_"), getattr(record, field.name)
        if field.name in leave_out or (value is None and field.default is None):
            continue
        if isinstance(value, pd.DataFrame):
            header[name], columns = pack_frame(name, value)
            arrays |= columns
        elif isinstance(value, np.ndarray):
            arrays[name] = value
        else:
            header[name] = _plain(value)
    return header, arrays


def unpack_fields(kind: type, header: Mapping[str, Any], arrays: Arrays) -> dict[str, Any]:
    """Undo `pack_fields`. A field that the bundle lacks is left out, and so takes its default."""
    fields: dict[str, Any] = {}
    types = get_type_hints(kind)
    for field in dataclasses.fields(kind):
        name = field.name.lstrip("_")
        if name in arrays:
            fields[field.name] = arrays[name]
        elif name in header and types[field.name] is pd.DataFrame:
            fields[field.name] = unpack_frame(name, header[name], arrays)
        elif name in header:
            fields[field.name] = TypeAdapter(types[field.name]).validate_python(header[name])
    return fields


def _plain(value: Any) -> Any:
    """Records as JSON objects. pydantic's own dump refuses the lone surrogates of transcripts."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value
