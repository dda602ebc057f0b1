"""Rows from tables: Parquet files, data sets and data frames."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from latentprog._extras import needs_extra
from latentprog.trajectories.formats._parts import decoded, without_nulls
from latentprog.trajectories.json_files import without_suffixes

_BATCH_ROWS = 16  # a row may hold megabytes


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
        names = batch.schema.names
        for cells in zip(*map(_values, batch.columns), strict=True):
            yield dict(zip(names, cells, strict=True))


def _values(array: Any) -> list[Any]:
    """An array as the JSON values that it was made from. Going by column is fastest."""
    import pyarrow

    if isinstance(array, pyarrow.ChunkedArray):
        return [value for chunk in array.chunks for value in _values(chunk)]
    if isinstance(array, pyarrow.JsonArray):
        return [decoded(text) for text in array.storage.to_pylist()]
    if isinstance(array, pyarrow.StructArray):
        # Arrow gave each object the fields of all others, filled with null.
        objects: list[Any] = [{} if is_valid else None for is_valid in array.is_valid().to_pylist()]
        for name, column in zip(array.type.names, array.flatten(), strict=True):
            for fields, value in zip(objects, _values(column), strict=True):
                if value is not None:
                    fields[name] = value
        return objects
    if type(array) in (pyarrow.ListArray, pyarrow.LargeListArray):
        items, lengths = iter(_values(array.flatten())), array.value_lengths().to_pylist()
        return [None if length is None else list(islice(items, length)) for length in lengths]
    is_map = isinstance(array, pyarrow.MapArray)
    return list(array.to_pylist(maps_as_pydicts="lossy" if is_map else None))
