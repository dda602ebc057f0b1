"""Time `TrajectoryDataset.load` against parsing the same bytes, and measure its memory.

    python benchmarks/reading.py FOLDER... [--megabytes 30 300] [--runs 25000]

Each folder of runs is copied until it has each of the given sizes. The last one also supplies the
runs for the native format, for one large file, and for the formats of `WRITERS`, in which its
text is written again with the bookkeeping that real files have. Times are the process's CPU time.
"""

import argparse
import gzip
import json
import logging
import math
import shutil
import tempfile
import time
import tracemalloc
import uuid
from pathlib import Path

import pyarrow
import pyarrow.parquet
from timing import print_machine

from latentprog import TrajectoryDataset

WHEN = "2026-04-12T05:12:28.660Z"
USAGE = {"input_tokens": 12172, "cached_input_tokens": 0, "output_tokens": 288, "total_tokens": 1}


def timed(call, repeats=1):
    best = float("inf")
    for _ in range(repeats):
        result = None  # so that freeing the last result is not timed
        start = time.process_time()
        result = call()
        best = min(best, time.process_time() - start)
    return best, result


def turns(run):
    """Each step's call id, text, command and output."""
    for step in run.steps:
        command = step.tool_calls[0].command if step.tool_calls else "true"
        yield f"call_{step.index:024}", step.content.partition("```")[0], command, step.output


def claude_code(run):
    lines, session = [], str(uuid.uuid4())

    def add(role, content, message=(), **fields):
        parent = lines[-1]["uuid"] if lines else None
        line = {"parentUuid": parent, "isSidechain": False, "userType": "external", "cwd": "/app"}
        line |= {"sessionId": session, "version": "2.1.59", "gitBranch": "HEAD", "type": role}
        line |= {"message": {"role": role, "content": content, **dict(message)}, **fields}
        lines.append(line | {"uuid": str(uuid.uuid4()), "timestamp": WHEN})

    add("user", run.prompt)
    for id, text, command, output in turns(run):
        reply = {"model": "m", "id": id, "type": "message", "stop_reason": None, "usage": USAGE}
        use = {"type": "tool_use", "id": id, "name": "Bash", "input": {"command": command}}
        for part in ({"type": "text", "text": text}, use):
            add("assistant", [part], reply, requestId=id)
        result = {"tool_use_id": id, "type": "tool_result", "content": output, "is_error": False}
        add("user", [result], toolUseResult={"stdout": output, "stderr": "", "interrupted": False})
    return lines


def items(run):
    yield {
        "type": "message",
        "role": "user",
        "content": [{"type": "input_text", "text": run.prompt}],
    }
    for id, text, command, output in turns(run):
        yield {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": text}],
        }
        arguments = json.dumps({"cmd": command, "workdir": "/app"})
        yield {
            "type": "function_call",
            "name": "exec_command",
            "arguments": arguments,
            "call_id": id,
        }
        output = (
            f"Chunk ID: 1\nWall time: 0.1 seconds\nProcess exited with code 0\nOutput:\n{output}"
        )
        yield {"type": "function_call_output", "call_id": id, "output": output}


def codex(run):
    lines = [
        ("session_meta", {"id": run.id, "base_instructions": {"text": run.messages[0].content}})
    ]
    for item in items(run):
        lines.append(("response_item", item))
        if item["type"] == "message":
            lines.append(
                ("event_msg", {"type": "agent_message", "message": item["content"][0]["text"]})
            )
        elif item["type"] == "function_call":
            info = {"total_token_usage": USAGE, "last_token_usage": USAGE}
            lines.append(("event_msg", {"type": "token_count", "info": info}))
    return [{"timestamp": WHEN, "type": kind, "payload": payload} for kind, payload in lines]


def gemini_cli(run):
    records = [{"id": "0", "timestamp": WHEN, "type": "user", "content": [{"text": run.prompt}]}]
    for id, text, command, output in turns(run):
        tool = {"id": id, "name": "run_shell_command"}
        response = {"output": f"Output: {output}\nProcess Group PGID: 5573"}
        call = tool | {"args": {"command": command}, "status": "success", "timestamp": WHEN}
        call |= {"result": [{"functionResponse": tool | {"response": response}}]}
        reply = {"id": id, "timestamp": WHEN, "type": "gemini", "content": text, "model": "m"}
        records.append(reply | {"tokens": USAGE, "toolCalls": [call | {"resultDisplay": output}]})
    return [{"sessionId": run.id, "projectHash": "0", "messages": records}]


def chat(run, inspect=False):
    messages = [{"role": "user", "content": run.prompt}]
    for id, text, command, output in turns(run):
        call = {"name": "bash", "arguments": {"command": command}}
        call = (
            {"function": "bash", "arguments": call["arguments"]} if inspect else {"function": call}
        )
        messages.append({"role": "assistant", "content": text, "tool_calls": [{"id": id} | call]})
        messages.append({"role": "tool", "content": output, "tool_call_id": id})
    return messages


def inspect_log(run):
    """A log's events hold each reply and result again."""
    messages = [message | {"id": str(uuid.uuid4())} for message in chat(run, inspect=True)]
    events = [{"event": "model", "timestamp": WHEN, "output": m, "usage": USAGE} for m in messages]
    sample = {"id": run.task_id, "epoch": 1, "target": "", "messages": messages, "events": events}
    return [{"version": 2, "eval": {"task": "t", "model": "m"}, "samples": [sample]}]


def sharegpt(run):
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    conversation = [{"from": speakers[m.role], "value": m.content} for m in run.messages]
    return [{"conversations": conversation}]


WRITERS = {
    "claude-code": claude_code,
    "codex": codex,
    "gemini-cli": gemini_cli,
    "inspect": inspect_log,
    "responses": lambda run: [{"input": list(items(run))}],
    "conversations": sharegpt,
}


def rewritten(runs, write, folder):
    """Agents write a file a run, and data sets a line a run."""
    folder.mkdir()
    for number, run in enumerate(runs):
        is_row = folder.name in ("responses", "conversations")
        with (folder / f"{0 if is_row else number}.jsonl").open("a") as file:
            file.writelines(json.dumps(line) + "\n" for line in write(run))
    return folder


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
    report(name, len(runs), sum(map(len, documents)), loading, parsing, reading)
    shutil.rmtree(folder)


def compare_parquet(runs, path, megabytes):
    """Here parsing is pyarrow's reading of the file into Python objects."""
    table = pyarrow.Table.from_pylist([{"messages": chat(run)} for run in runs])
    table = pyarrow.concat_tables([table] * math.ceil(megabytes * 1e6 / table.nbytes))
    pyarrow.parquet.write_table(table, path, row_group_size=len(runs), use_dictionary=False)

    def parse():
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(64, use_threads=False):
            batch.to_pylist()

    (parsing, _), (loading, loaded) = timed(parse, 3), timed(lambda: load(path), 3)
    report("parquet", len(loaded), table.nbytes, loading, parsing, parsing)


def report(name, runs, size, loading, parsing, reading):
    print(
        f"{name:22}{runs:7}{size / 1e6:7.0f}{loading:9.3f}"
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
    parser.add_argument("--megabytes", type=float, nargs="+", default=[30, 300])
    parser.add_argument("--runs", type=int, default=25_000, help="of the large file, or 0")
    arguments = parser.parse_args()
    logging.getLogger("latentprog").setLevel(logging.ERROR)
    print_machine("pydantic", "pyarrow")
    print(f"{'':22}{'runs':>7}{'MB':>7}{'load, s':>9}{'/ json.loads':>14}{'/ read + loads':>18}")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        last = arguments.folders[-1]
        runs = load(last)
        written = [rewritten(runs, write, scratch / name) for name, write in WRITERS.items()]
        for megabytes in arguments.megabytes:
            for source in [*arguments.folders, *written]:
                compare(source.name, copies(source, scratch / "copies", megabytes))
            copied = load(copies(last, scratch / "copies", megabytes))
            copied.save(scratch / "own" / "runs.jsonl", progress=False)
            shutil.rmtree(scratch / "copies")
            compare("native", scratch / "own")
            compare_parquet(runs, scratch / "runs.parquet", megabytes)
        if arguments.runs:
            many_runs(last, scratch / "many", arguments.runs)


if __name__ == "__main__":
    main()
