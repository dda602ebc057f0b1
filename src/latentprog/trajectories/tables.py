"""Rows from tables: Parquet files, data sets and data frames."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from latentprog._extras import needs_extra
from latentprog.trajectories.formats._parts import decoded, without_nulls
from latentprog.trajectories.json_files import without_suffixes

_BATCH_ROWS = 64  # a row may hold megabytes

_Convert = Callable[[Any], Any]


def is_parquet(path: Path) -> bool:
    if without_suffixes(path.name) != path.name:
        return path.suffix.lower() in (".parquet", ".parq", ".pq")
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    """A file's rows, a few at a time."""
    with needs_extra("parquet"):
        import pyarrow
        import pyarrow.parquet
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from _arrow_rows(file.iter_batches(_BATCH_ROWS, use_threads=False))
    except pyarrow.ArrowException as error:
        raise ValueError(f"it is truncated, or not Parquet ({error})") from error


def rows_of(table: Iterable[Any]) -> Iterator[Any]:
    """The rows of a table or of any iterable, as plain JSON values."""
    given: Any = table
    if hasattr(given, "with_format"):  # a data set of Hugging Face's, which may be streamed
        return _arrow_rows(given.with_format("arrow").iter(_BATCH_ROWS))
    if hasattr(given, "to_batches"):
        return _arrow_rows(given.to_batches(_BATCH_ROWS))
    if hasattr(given, "iloc") and hasattr(given, "columns"):
        given = given.astype(object).where(given.notna(), None).to_dict("records")
    return (without_nulls(row) if _is_from_pandas(row) else row for row in given)


def _is_from_pandas(row: Any) -> bool:
    return isinstance(row, dict) and any(isinstance(cell, np.ndarray) for cell in row.values())


def _arrow_rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        converters = {field.name: _converter(field.type) for field in batch.schema}
        for row in batch.to_pylist():
            for name, convert in converters.items():
                if convert and row[name] is not None:
                    row[name] = convert(row[name])
            yield row


def _converter(kind: Any) -> _Convert | None:
    """What undoes Arrow's way to store a JSON value of this type, if anything has to."""
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):
        return decoded
    if isinstance(kind, pyarrow.MapType):
        of_value = _converter(kind.item_type)
        return lambda pairs: {k: of_value(v) if of_value and v else v for k, v in pairs}
    if isinstance(kind, pyarrow.StructType):
        nested = [(field.name, inner) for field in kind if (inner := _converter(field.type))]

        def unpadded(padded: dict[str, Any]) -> dict[str, Any]:
            # Each object was given the fields of all others, filled with null.
            fields = {name: value for name, value in padded.items() if value is not None}
            for name, convert in nested:
                if name in fields:
                    fields[name] = convert(fields[name])
            return fields

        return unpadded
    if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType) and (
        of_item := _converter(kind.value_type)
    ):
        return lambda items: [item if item is None else of_item(item) for item in items]
    return None
