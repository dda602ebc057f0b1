"""Time `TrajectoryDataset.load` against `json.loads` of the same bytes, and measure its memory.

    python benchmarks/reading.py FOLDER... [--megabytes 30] [--runs 25000]

Each folder of runs is copied until it has the given size. The last one also supplies the runs for
the native format and for one large file.
"""

import argparse
import gzip
import json
import logging
import math
import shutil
import tempfile
import tracemalloc
from pathlib import Path

from timing import print_machine, timed

from latentprog import TrajectoryDataset


def load(path):
    return TrajectoryDataset.load(path, progress=False)


def files_in(folder):
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


def values_in(path):
    raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return raw.splitlines() if ".jsonl" in path.name else [raw]


def parse_all(documents):
    for document in documents:
        json.loads(document)


def compare(name, folder, repeats=3):
    files = [path for path in files_in(folder) if path.suffix != ".csv"]
    documents = [value for path in files for value in values_in(path)]
    parsing, _ = timed(lambda: parse_all(documents), repeats)
    reading, _ = timed(lambda: parse_all(v for path in files for v in values_in(path)), repeats)
    loading, runs = timed(lambda: load(folder), repeats)
    print(
        f"{name:22}{len(runs):7}{sum(map(len, documents)) / 1e6:7.0f}{loading:9.3f}"
        f"{loading / parsing:14.2f}{loading / reading:18.2f}"
    )


def copies(source, target, megabytes):
    size = sum(len(value) for path in files_in(source) for value in values_in(path))
    for copy in range(math.ceil(megabytes * 1e6 / size)):
        shutil.copytree(source, target / str(copy), copy_function=shutil.copyfile)
        for folder in (target / str(copy), *(target / str(copy)).glob("*/")):
            folder.chmod(0o755)
    return target


def many_runs(source, folder, count):
    """One JSON Lines file of `count` chats, and what loading it keeps in memory."""
    chats = [
        json.dumps({"messages": [{"role": m.role, "content": m.content} for m in run.messages]})
        for run in load(source)
    ]
    folder.mkdir()
    with (folder / "runs.jsonl").open("w") as file:
        file.writelines(chats[number % len(chats)] + "\n" for number in range(count))
    with (folder / "runs.jsonl").open("rb") as file:
        parsing, _ = timed(lambda: parse_all(file))
    loading, runs = timed(lambda: load(folder))
    again, _ = timed(lambda: sum(len(run.messages) for run in runs))
    tracemalloc.start()
    runs = load(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"{len(runs)} chats in one file of {(folder / 'runs.jsonl').stat().st_size / 1e6:.0f} MB: "
        f"load {loading:.1f} s ({loading / parsing:.2f} x read + json.loads), "
        f"peak {peak / 1e6:.0f} MB; every transcript again {again:.1f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--megabytes", type=float, default=30)
    parser.add_argument("--runs", type=int, default=25_000)
    arguments = parser.parse_args()
    logging.getLogger("latentprog").setLevel(logging.ERROR)
    print_machine("pydantic")
    print(f"{'':22}{'runs':>7}{'MB':>7}{'load, s':>9}{'/ json.loads':>14}{'/ read + loads':>18}")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for source in arguments.folders:
            compare(source.name, copies(source, scratch / source.name, arguments.megabytes))
        last = arguments.folders[-1]
        load(scratch / last.name).save(scratch / "native" / "runs.jsonl")
        compare("native", scratch / "native")
        many_runs(last, scratch / "many", arguments.runs)


if __name__ == "__main__":
    main()
