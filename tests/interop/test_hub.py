"""`import hf` through the hub's real client, against a server on loopback and a cache folder of the test's own."""

import hashlib
import json
import socket
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import torch
from small_models import FILES_OF

from megaplato.interop.exporting.export import export_model
from megaplato.interop.hugging_face import open_hugging_face
from megaplato.objectives.building import build_network
from megaplato.storage.model_folder import read_model
from peft_models import assert_scores_alike, import_peft, our_logits, random_adapter
from wrapped_models import save_wrapped

NAME, ADAPTER = "someone/model", "someone/adapter"
COMMIT = "0" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        self.content = (hub.adapter if self.path.startswith(f"/{ADAPTER}/") else hub.files).get(
            self.path.rpartition("/")[2]
        )
        if hub.hangs_up:
            return
        if hub.refusal:
            self.answer(*hub.refusal)
        elif self.content is None:
            self.answer(404, {"X-Error-Code": "EntryNotFound"})
        else:
            self.answer(200, {"ETag": hashlib.sha256(self.content).hexdigest(), "Content-Length": len(self.content)})

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.content or b"")

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in ({"X-Repo-Commit": COMMIT} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves `files`, and `adapter` as ADAPTER, unless it is given a `refusal` (a status and headers) or `hangs_up`."""
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.adapter = {}, {}
    server.refusal = None
    server.hangs_up = False
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, token=False))
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # the client waits between its retries
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    look_up = socket.getaddrinfo

    def look_up_only_the_server(host, port, *arguments, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"The client would have gone to {host}:{port}.")
        return look_up(host, port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_only_the_server)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    yield server
    server.shutdown()
    thread.join()
    server.server_close()


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def fill_cache(tmp_path, files):
    """Lays the files out as `hf download` does, which records nothing about the files that a model lacks."""
    model = tmp_path / "cache/models--someone--model"
    snapshot = model / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    for name, content in files.items():
        (snapshot / name).write_bytes(content)
    (model / "refs").mkdir()
    (model / "refs/main").write_text(COMMIT)
    return snapshot


@pytest.fixture
def import_hf(command, tmp_path):
    def run(name=NAME):
        code, _, errors = command("import", "hf", name, "--out", tmp_path / "model")
        return code, errors

    return run


@pytest.mark.parametrize(
    ("status", "code", "reason", "remedy"),
    [
        (401, "GatedRepo", "You must be authenticated to access it.", "hf auth login"),
        (403, "GatedRepo", "Your request is awaiting a review.", "ask for access"),
        (401, "RepoNotFound", "Invalid username or password.", "If it is private"),
        (404, "RepoNotFound", "Repository not found", "Check the name"),
        (401, "", "Invalid credentials in Authorization header", "hf auth login"),
        (403, "", "This token has no read permission", "hf auth login"),
        (503, "", "Down for maintenance", "Try again"),
    ],
)
def test_a_refusal_keeps_its_reason_and_gives_a_remedy(hub, import_hf, status, code, reason, remedy):
    hub.refusal = status, {"X-Error-Code": code, "X-Error-Message": reason}
    exit_code, errors = import_hf()
    message = errors.rpartition("error: ")[2]
    assert exit_code == 1 and reason in message and remedy in message
    assert ("is gated" in message) == (code == "GatedRepo")


def test_a_hub_that_cannot_be_reached(hub, import_hf):
    hub.hangs_up = True
    code, errors = import_hf()
    assert code == 1 and "could not be reached (Server disconnected" in errors and "Check the network" in errors


def test_offline_with_an_empty_cache(hub, import_hf, monkeypatch):
    go_offline(monkeypatch)
    code, errors = import_hf()
    assert code == 1 and "unset HF_HUB_OFFLINE" in errors


def test_a_path_that_is_no_folder(hub, import_hf, tmp_path):
    code, errors = import_hf(tmp_path / "absent")
    assert code == 1 and "neither a folder nor" in errors


@pytest.mark.parametrize("family", FILES_OF)
@pytest.mark.parametrize("outage", ["offline", "unreachable", "gated"])
def test_what_was_imported_once_imports_again_without_the_hub(hub, import_hf, monkeypatch, tmp_path, family, outage):
    hub.files = FILES_OF[family]()
    assert import_hf()[0] == 0
    expected = build_network(read_model(tmp_path / "model")).state_dict()
    if outage == "offline":
        go_offline(monkeypatch)
    elif outage == "unreachable":
        hub.hangs_up = True
    else:
        hub.refusal = 401, {"X-Error-Code": "GatedRepo"}
    code, errors = import_hf()
    assert code == 0, errors
    torch.testing.assert_close(build_network(read_model(tmp_path / "model")).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", FILES_OF)
def test_a_cached_model_with_neither_safetensors_nor_tokenizer_json(hub, import_hf, monkeypatch, tmp_path, family):
    fill_cache(tmp_path, FILES_OF[family]() | {"tokenizer_config.json": json.dumps({"do_lower_case": False}).encode()})
    go_offline(monkeypatch)
    code, errors = import_hf()
    assert code == 0, errors
    capitals, small = read_model(tmp_path / "model").tokenizer.encode(["RED", "red"])
    assert capitals != small


def test_offline_nobody_guesses_whether_bert_is_cased(hub, import_hf, monkeypatch, tmp_path):
    """The cache cannot tell whether the model has a tokenizer_config.json. The message's remedy settles it."""
    snapshot = fill_cache(tmp_path, FILES_OF["bert"]())
    go_offline(monkeypatch)
    code, errors = import_hf()
    assert code == 1 and "tokenizer_config.json" in errors and str(snapshot) in errors
    assert import_hf(snapshot)[0] == 0


def test_offline_weights_that_were_never_fetched_are_not_called_absent(hub, import_hf, monkeypatch, tmp_path):
    fill_cache(tmp_path, {"config.json": FILES_OF["gpt2"]()["config.json"]})
    go_offline(monkeypatch)
    code, errors = import_hf()
    assert code == 1 and "model.safetensors" in errors and "unset HF_HUB_OFFLINE" in errors


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_mistyped_name_is_called_one_when_the_hub_gives_no_reason(hub, import_hf, status):
    hub.refusal = status, {}
    code, errors = import_hf("runs/mybot")
    assert code == 1 and "error: There is no folder runs/mybot" in errors and "Check the name" in errors
    assert str(status) not in errors


def test_a_model_on_the_hub_keeps_its_name_and_an_adapter_beside_it_is_not_passed_over(hub, import_hf, tmp_path):
    hub.files = FILES_OF["gpt2"]()
    assert import_hf()[0] == 0 and read_model(tmp_path / "model").history == ({"source": NAME},)
    hub.files["adapter_config.json"] = b'{"peft_type": "IA3"}'
    code, errors = import_hf("someone/adapted")
    assert code == 1 and "peft_type=IA3" in errors


def test_an_adapter_names_its_base_on_the_hub_at_its_commit(hub, tmp_path):
    peft = import_peft()
    hub.files = {path.name: path.read_bytes() for path in save_wrapped("mistral", tmp_path / "base").iterdir()}
    export_model(model := random_adapter(NAME), folder := tmp_path / "adapter", "peft", None, None)
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, COMMIT)
    assert f'base_model: "{NAME}"' in (folder / "README.md").read_text()
    assert_scores_alike(model, peft.AutoPeftModelForCausalLM.from_pretrained(folder))

    hub.adapter = {path.name: path.read_bytes() for path in folder.iterdir()}
    back = open_hugging_face(ADAPTER)
    assert back.history == ({"source": ADAPTER},) and back.base == model.base
    assert torch.equal(our_logits(back), our_logits(model))
