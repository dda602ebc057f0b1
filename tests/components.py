"""The real parts that `scripts/components.sh` installs. A test that lacks one is skipped."""

import os
import shutil
import socket
import subprocess
import time
import uuid
from functools import cache
from pathlib import Path
from urllib.request import urlopen

import pytest

PARTS = Path(__file__).parents[1] / ".components"
EDITORS = PARTS / "editors"
DEBIAN, BUSYBOX = "localhost/latentprog-debian", "localhost/latentprog-busybox"
PODMAN = {"environment_class": "podman", "run_args": ["--pull=never"]}
if (PARTS / "containers.conf").exists():
    os.environ.setdefault("CONTAINERS_CONF", str(PARTS / "containers.conf"))


def need(is_there, what):
    if not is_there:
        pytest.skip(f"no {what}: see scripts/components.sh")


def podman(*arguments):
    done = subprocess.run(["podman", *map(str, arguments)], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout.strip()


@cache
def _has_images():
    exists = ["podman", "image", "exists", BUSYBOX]
    return shutil.which("podman") and not subprocess.run(exists, capture_output=True).returncode


def need_podman():
    need(_has_images(), "Podman with its test images")


class Images:
    """Builds images from a folder laid over one of the test images."""

    def __init__(self):
        need_podman()
        self.made = set()

    def __call__(self, folder, name=None, base=DEBIAN, env=None):
        name = name or f"localhost/latentprog-test-{uuid.uuid4().hex}"
        container = podman("create", "--pull=never", base, "true")
        podman("cp", f"{folder}/.", f"{container}:/")
        changes = [f"--change=ENV {variable}={value}" for variable, value in (env or {}).items()]
        self.made.add(podman("commit", "--quiet", *changes, container, name))
        podman("rm", container)
        return name

    def remove(self):
        for image in self.made:
            subprocess.run(["podman", "rmi", "--force", image], capture_output=True)


class LlamaServer:
    """SmolLM2-135M-Instruct behind llama.cpp's server, on loopback."""

    def __init__(self, context=512, slots=2):
        need((PARTS / "smol.gguf").exists(), "llama-server")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}/v1"
        options = f"--host 127.0.0.1 --port {port} --jinja -c {context * slots} -np {slots} -t 1"
        model = ["--model", PARTS / "smol.gguf"]
        self._command = [PARTS / "llama/bin/llama-server", *model, *options.split()]

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(self._command, **quiet)
        while True:
            assert self._process.poll() is None, "llama-server did not start"
            try:
                return urlopen(f"{self.url}/health").close()
            except OSError:
                time.sleep(0.1)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()
