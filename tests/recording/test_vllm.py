"""Recording from a server that speaks vLLM's protocol. vLLM itself needs CUDA.

Its answers are real ones of vLLM 0.30, or are computed with plain hooks and written as it writes.
"""

import fcntl
import json
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import load_file, save

import latentprog as lp
from latentprog.recording import VllmServer, vllm
from latentprog.trajectories import RecordedTokens
from latentprog.trajectories.formats._served import TokenLog, turn_of
from tests.recording.tiny import (
    TEMPLATE,
    assert_close,
    reference,
    tiny_model,
    tiny_run,
    tiny_tokenizer,
)

RUNS = [tiny_run(f"r{n}", f"t{n // 2}", reasoning=True) for n in range(6)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": "alias", "owned_by": "vllm"} | self.server.card]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.path, request["model"], request["max_tokens"]) == (
            "/v1/completions",
            "alias",
            1,
        )
        if self.server.is_down(request["prompt"]):
            return  # The connection ends with no answer.
        self.answer(200, {"kv_transfer_params": self.server.extract(request["prompt"])})

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.files = f"http://127.0.0.1:{self.server_port}/v1", folder / "states"
        self.files.mkdir()
        self.model, self.layers, self.prompts = tiny_model(), [1, 3], []
        self.model.save_pretrained(folder / "model")
        tiny_tokenizer().save_pretrained(folder / "model")
        self.card = {"root": str(folder / "model"), "max_model_len": 4096}
        self.is_down, self._busy, self.most_at_once = lambda ids: False, threading.Lock(), 0

    def tensors(self, ids):
        with self._busy:
            states = reference(self.model, ids)[self.layers].transpose(0, 1).contiguous()
        return {"hidden_states": states, "token_ids": torch.tensor(ids)}

    def extract(self, ids):
        self.prompts.append(ids)
        path, content = self.files / f"{uuid.uuid4()}.safetensors", save(self.tensors(ids))
        lock = path.with_suffix(".safetensors.lock").open("w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        path.write_bytes(content[:99])
        self.most_at_once = max(self.most_at_once, len(list(self.files.glob("*.lock"))))

        def finish():
            time.sleep(0.2)
            path.write_bytes(content)
            lock.close()

        threading.Thread(target=finish).start()
        return {"hidden_states_path": str(path)}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(vllm, "PAUSES_SECONDS", (0, 0))
    with Server(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def record(server, path, runs=RUNS, layers=(1, 3), **options):
    recorder = lp.ActivationRecorder(VllmServer(server.url, **options), layers=layers)
    return recorder.record(runs, path, progress=False)


@pytest.mark.parametrize(("forget", "n_contexts"), [(False, 6), (True, 18)])
def test_a_server_fills_the_store_that_the_model_would(server, forget, n_contexts, tmp_path):
    options = {"layers": [1, 3], "chat_template": TEMPLATE, "template_options": {"forget": forget}}
    local = lp.ActivationRecorder(server.card["root"], **options)
    served = lp.ActivationRecorder(VllmServer(server.url, in_flight=4), **options)
    store = served.record(RUNS, tmp_path / "served", progress=False)
    expected = local.record(RUNS, tmp_path / "local", progress=False)
    assert store.settings == expected.settings
    for run in RUNS:
        assert_close(store.rows(run.id, 3), expected.rows(run.id, 3))
        assert store.row_texts(run.id) == expected.row_texts(run.id)
    assert len(server.prompts) == n_contexts
    assert 1 < server.most_at_once <= 4
    assert not list(server.files.iterdir())

    # Either goes on where the other stopped.
    for recorder, path in ((served, expected.path), (local, store.path)):
        assert len(recorder.record([*RUNS, tiny_run("new", n_steps=1)], path, progress=False)) == 7
    assert len(server.prompts) == n_contexts + 1


def test_the_layers_are_found_out_and_some_may_be_left(server, tmp_path):
    assert record(server, tmp_path / "all", RUNS[:1], layers=None).layers == (1, 3)
    ids = list(range(30, 50))
    rows = lp.ActivationRecorder(VllmServer(server.url), layers=[3]).capture(ids, [-1, 2])
    assert_close(rows[3], reference(server.model, ids)[3, [-1, 2]])


def test_another_model_other_layers_or_other_ids_are_refused(server, tmp_path):
    def refused(message, **options):
        with pytest.raises(ValueError, match=message):
            record(server, path := tmp_path / uuid.uuid4().hex, RUNS[:1], **options)
        assert not list(path.glob("rows/*"))

    refused(r"gives layers \[1, 3\], not \[1, 2\]", layers=[1, 2])
    refused("gives 2 layers", layers=[1, 2, 3], check=False)
    refused("serves .*, not an/other", model="an/other", check=False)
    server.model = tiny_model(seed=1)
    refused("those of no layer")
    server.tensors = lambda ids: Server.tensors(server, ids[1:])
    refused("tokens that are not those")
    assert not list(server.files.iterdir())
    server.extract = lambda ids: None
    refused("gives no hidden states")


def test_the_files_may_be_mounted_elsewhere_and_the_weights_may_be_absent(server, tmp_path):
    server.extract = lambda ids: {
        "hidden_states_path": Server.extract(server, ids)["hidden_states_path"].replace(
            "/states/", "/a/"
        )
    }
    (tmp_path / "model/model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"VllmServer\(folder=\)"):
        record(server, tmp_path / "store", check=False)
    store = record(server, tmp_path / "store", check=False, folder=server.files)
    assert (len(store), store.model_fingerprint) == (6, None)
    server.layers = [1, 2]
    with pytest.raises(ValueError, match="another computation"):
        record(server, tmp_path / "store", check=False, folder=server.files)


def test_a_server_that_fails_loses_no_finished_run(server, tmp_path):
    server.is_down = lambda ids: len(server.prompts) >= 2
    with pytest.raises(OSError, match="closed connection"):
        record(server, tmp_path / "store", in_flight=1)
    assert len(lp.ActivationStore.open(tmp_path / "store")) == 2
    failures = iter([True, True])  # It is restarting.
    server.is_down = lambda ids: next(failures, False)
    assert len(record(server, tmp_path / "store", in_flight=1)) == len(server.prompts) == 6
    server.shutdown()
    server.server_close()
    with pytest.raises(ConnectionError, match="No vLLM server answers"):
        record(server, tmp_path / "store")


def test_the_servers_context_is_a_limit_too(server, tmp_path):
    server.card["max_model_len"] = 200
    with pytest.raises(ValueError, match="longer than the context of 199 tokens"):
        record(server, tmp_path / "store")


@pytest.mark.parametrize("file", ["replay", "turn2"])
def test_real_vllm_rows_equal_the_local_recorders(file, server, shared, tmp_path):
    response = json.loads((shared / "serving/vllm/responses.json").read_text())["turn2"]
    real = load_file(shared / f"serving/vllm/{file}.safetensors")
    server.card["root"] = response["model"]
    # The model is causal, so a file's first rows are what the server gives for its first ids.
    server.tensors = lambda ids: {name: tensor[: len(ids)].clone() for name, tensor in real.items()}

    log = TokenLog(response["model"])
    log.add(turn := turn_of(response))
    assert turn.logprobs[0] == response["choices"][0]["logprobs"]["content"][0]["logprob"]
    runs = [lp.Trajectory("real", tokens=RecordedTokens(log.tokens.steps), n_steps=1)]
    stores = [
        lp.ActivationRecorder(source, layers=[1, 15, 30]).record(
            runs, tmp_path / name, 2, progress=False
        )
        for name, source in (("served", VllmServer(server.url)), ("local", response["model"]))
    ]
    for layer in (1, 15, 30):
        assert_close(*(store.rows("real", layer) for store in stores), 1e-4)
    with pytest.raises(ValueError, match=r"gives layers \[1, 15, 30\], not \[1, 16, 30\]"):
        lp.ActivationRecorder(VllmServer(server.url), layers=[1, 16, 30]).capture(turn.prompt)
