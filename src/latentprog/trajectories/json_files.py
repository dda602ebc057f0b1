"""The JSON values in a file: one document or JSON Lines, plain or gzipped, within limits."""

import gzip
import io
import json
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

MAX_VALUE_BYTES = 512 * 2**20
"""The largest document or line, once unpacked. A JSON Lines file may have any size."""

MAX_NESTING = 200
"""The deepest nesting of arrays and objects: the parser's own limit."""

_PIECE_BYTES = 2**21
_JSON_SUFFIXES = re.compile(r"(\.(traj|trajectory|jsonl?|ndjson))+(\.gz)?$", re.IGNORECASE)
_OTHER_SUFFIXES = re.compile(r"\.(parquet|parq|pq|eval)$", re.IGNORECASE)
_JSON_OPENING = re.compile(rb'[\s\[]*\{\s*"')
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class Record(NamedTuple):
    """A parsed value and where it came from.

    Attributes:
        size: How many bytes of JSON it took, if it came from JSON of its own.
        place: Where a person finds it, such as "line 3". Empty for a whole file.
        raw: Its bytes, which start at `offset` in the unpacked file. None for a value that was
            cut out of another, or joined from several.
        is_lines: The bytes are JSON Lines, and the value lists them all.
    """

    value: Any
    size: int | None
    place: str = ""
    raw: bytes | None = None
    offset: int = 0
    is_lines: bool = False


def without_suffixes(name: str) -> str:
    """A file's name without such endings as ".traj.json.gz"."""
    stem = _JSON_SUFFIXES.sub("", name)
    return _OTHER_SUFFIXES.sub("", name) if stem == name else stem


@contextmanager
def unpacked(path: Path) -> Iterator["io.BufferedReader[io.FileIO] | gzip.GzipFile"]:
    """Open a file, through gzip if its first bytes say so."""
    with io.BufferedReader(io.FileIO(path), 2**16) as file:
        if file.peek(2).startswith(b"\x1f\x8b"):
            with gzip.GzipFile(fileobj=file) as stream:
                yield stream
        else:
            yield file


def read_rest(stream: io.BufferedIOBase, offset: int = 0) -> bytes:
    """The bytes from an offset to the end, or to just past the size limit."""
    stream.seek(offset)
    # In pieces, since one read would first set aside room for the whole limit.
    pieces = iter(partial(stream.read, _PIECE_BYTES), b"")
    return b"".join(islice(pieces, MAX_VALUE_BYTES // _PIECE_BYTES + 1))


def parse(raw: bytes) -> Any:
    """Parse one JSON value, or raise a ValueError that says what is wrong with it."""
    if len(raw) > MAX_VALUE_BYTES:
        raise ValueError(
            f"it holds a JSON value of more than {MAX_VALUE_BYTES >> 20} MiB, which is the limit. "
            "Write one run a line (JSON Lines)"
        )
    try:
        return from_json(raw.removeprefix(_BYTE_ORDER_MARK), cache_strings="keys")
    except ValueError as error:
        cause = str(error)
    if "surrogate" in cause or "hex escape" in cause:
        # Half a surrogate pair, as in output cut inside an emoji, is JSON that only Python takes.
        try:
            return json.loads(raw)
        except (ValueError, RecursionError) as error:
            cause = str(error)
    if "recursion" in cause:
        raise ValueError(f"it nests more than {MAX_NESTING} levels deep, which is the limit")
    if "unicode code point" in cause or json.detect_encoding(raw).startswith("utf-16"):
        raise ValueError(f"it is not UTF-8 ({cause}). Save it as UTF-8, as JSON requires")
    if cause.startswith("EOF"):
        raise ValueError(f"it is truncated: the JSON ends early ({cause})")
    raise ValueError(f"it is not valid JSON ({cause})")


def read_records(path: Path) -> Generator[Record, None, None]:
    """Yield a file's document, or each of its lines. A log or other such file yields nothing."""
    with unpacked(path) as stream:
        named_as_json = without_suffixes(path.name) != path.name
        opening = stream.peek(1)[:1024].removeprefix(_BYTE_ORDER_MARK)
        if not named_as_json and not _JSON_OPENING.match(opening):
            return
        lines = _lines(stream)
        number, offset, line = next(lines, (0, 0, b""))
        if not line:
            raise ValueError("it is empty")
        try:
            first = Record(parse(line), len(line), "", line, offset)
        except ValueError:
            raw = line if len(line) > MAX_VALUE_BYTES else read_rest(stream, offset)
            yield Record(parse(raw), len(raw), "", raw, offset)
            return
        following = next(lines, None)
        yield first._replace(place=f"line {number}") if following else first
        while following:
            number, offset, line = following
            try:
                value = parse(line)
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from error
            yield Record(value, len(line), f"line {number}", line, offset)
            following = next(lines, None)


def parse_lines(raw: bytes) -> Any:
    """Parse JSON Lines as one array, which is much faster than line by line."""
    return parse(b"[%b]" % raw.removeprefix(_BYTE_ORDER_MARK).strip().replace(b"\n", b","))


def read_lines(path: Path) -> Record | None:
    """All of a file's lines as one value, or None if only `read_records` can tell what they are."""
    with unpacked(path) as stream:
        raw = read_rest(stream)
    try:
        return Record(parse_lines(raw), len(raw), "", raw, 0, is_lines=True)
    except ValueError:
        return None


def _lines(
    stream: "io.BufferedReader[io.FileIO] | gzip.GzipFile",
) -> Iterator[tuple[int, int, bytes]]:
    """Yield the number, offset and bytes of each line that is not blank."""
    number = offset = blank = 0
    while line := stream.readline(MAX_VALUE_BYTES + 1):
        number += 1
        if len(line) > MAX_VALUE_BYTES or not line.isspace():
            yield number, offset, line
        else:
            # The blank lines that are already read go at once: a small gzip can hold millions.
            ahead = stream.peek(1)
            line += stream.read(ahead.rfind(b"\n", 0, len(ahead) - len(ahead.lstrip())) + 1)
            number += line.count(b"\n") - 1
            blank += len(line)
            if blank > MAX_VALUE_BYTES:
                raise ValueError(f"it holds over {MAX_VALUE_BYTES >> 20} MiB of blank lines")
        offset += len(line)
