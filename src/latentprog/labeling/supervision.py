"""Run one bubblewrap command, and end all its processes when it finishes or passes a limit."""

import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from latentprog.labeling.tasks import Limits
from latentprog.labeling.workspace import MachineError, Outcome, WorkspaceError

POLL_SECONDS = 0.05
# A longer gap between polls means that we were suspended, which is not the command's time.
LONGEST_GAP_SECONDS = 1.0
LEAST_FREE_BYTES = 2**18


def supervise(
    bwrap: str, arguments: Sequence[str], stdin: bytes, seconds: float, limits: Limits, disk: Path
) -> Outcome:
    """Run bubblewrap, whose command is process 1 of its own namespace, and writes to `disk`."""
    read_end, write_end = os.pipe()
    with (
        open(read_end, "rb") as status,  # noqa: PTH123
        open(write_end, "wb") as our_end,  # noqa: PTH123
        tempfile.TemporaryFile() as feed,
    ):
        feed.write(stdin)
        feed.seek(0)
        with subprocess.Popen(
            [bwrap, "--json-status-fd", str(write_end), *arguments],
            stdin=feed,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[write_end],
            env={},
            start_new_session=True,  # Ctrl-C must not pass for a crash of the command.
        ) as process:
            our_end.close()
            init = json.loads(status.readline() or "{}").get("child-pid")
            try:
                output, limit = _watch(process, init, seconds, limits, disk)
            finally:
                # The kernel ends a namespace's other processes before it reports process 1's end.
                if init and process.poll() is None:
                    with suppress(ProcessLookupError):
                        os.kill(init, signal.SIGKILL)
        _check_room(disk)
        if limit:
            return Outcome(output, -1, limit)
        if b"exit-code" not in status.read():
            raise WorkspaceError(f"bubblewrap failed: {output[-2000:].decode(errors='replace')}")
        return Outcome(output, process.returncode)


def _watch(
    process: subprocess.Popen[bytes], init: int, seconds: float, limits: Limits, disk: Path
) -> tuple[bytes, str | None]:
    """Collect output until bubblewrap ends, or until a limit is passed, which is then named."""
    assert process.stdout
    pipe = select.poll()
    pipe.register(process.stdout, select.POLLIN)
    output = bytearray()
    elapsed, checked = 0.0, time.monotonic()
    while True:
        if pipe.poll(POLL_SECONDS * 1000):
            chunk = os.read(process.stdout.fileno(), 2**16)
            if not chunk:  # bubblewrap itself holds the pipe open for as long as it runs.
                process.wait()
                return bytes(output), None
            output += chunk
            if len(output) > limits.output_bytes:
                return bytes(output[: limits.output_bytes]), "output"
        gap = time.monotonic() - checked
        if gap >= POLL_SECONDS:
            _check_room(disk)
            checked += gap
            elapsed += min(gap, LONGEST_GAP_SECONDS)
            if limit := "time" if elapsed > seconds else _passed_limit(init, limits):
                return bytes(output), limit


def _passed_limit(init: int, limits: Limits) -> str | None:
    """Measure the sandbox through its own /proc.

    A limit on address space would bind each process alone, and stop Node, Go and Java at start.
    """
    root = Path(f"/proc/{init}/root/proc")
    processes = []
    with suppress(OSError):
        if root.samefile("/proc"):  # bubblewrap has not yet changed its root.
            return None
        processes = [process for process in root.iterdir() if process.name.isdecimal()]
    if len(processes) > limits.processes:
        return "process"
    # The first sum is quick, but counts a shared page once for each process that maps it.
    for measure in (_resident_bytes, _proportional_bytes):
        if sum(map(measure, processes)) <= limits.memory_bytes:
            return None
    return "memory"


def _resident_bytes(process: Path) -> int:
    with suppress(OSError, IndexError):  # It has just ended.
        return int((process / "statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _proportional_bytes(process: Path) -> int:
    with suppress(OSError, IndexError):
        return 1024 * int((process / "smaps_rollup").read_bytes().partition(b"Pss:")[2].split()[0])
    return _resident_bytes(process)


def _check_room(disk: Path) -> None:
    """What a command does on a full disk says nothing about it, whoever filled the disk."""
    room = os.statvfs(disk)
    if room.f_bavail * room.f_frsize < LEAST_FREE_BYTES or (room.f_files and not room.f_favail):
        raise MachineError(f"The disk of {disk.parent} is full. Make room, or set TMPDIR.")
