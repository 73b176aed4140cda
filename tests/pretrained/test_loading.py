"""Where models come from: folders, the download cache and a mock of the Hub."""

import hashlib
import inspect
import json
import os
import runpy
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from torch.testing import assert_close

from mha_lab.pretrained import load

COMMIT = "a" * 40


class FakeHub(ThreadingHTTPServer):
    """Serves one folder as the model `book/tiny`, on a loopback port."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.statuses = 0, []  # to answer with before any 200
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        tree = [{"type": "file", "path": n, "size": 1, "oid": n} for n in files]
        info = json.dumps({"id": "book/tiny", "sha": COMMIT}).encode()
        api = "/api/models/book/tiny"
        self.routes = {api: info}
        for revision in ("main", COMMIT):
            self.routes[f"{api}/revision/{revision}"] = info
            self.routes[f"{api}/tree/{revision}"] = json.dumps(tree).encode()
            for name, content in files.items():
                self.routes[f"/book/tiny/resolve/{revision}/{name}"] = content
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        path = self.path.partition("?")[0]
        body = self.server.routes.get(path, b"")
        found = path in self.server.routes
        status = self.server.statuses.pop(0) if self.server.statuses else None
        self.send_response(status or (200 if found else 404))
        if not (status or found):
            missing = "Entry" if "/book/tiny/" in path else "Repo"
            self.send_header("X-Error-Code", f"{missing}NotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def fake_hub(saved, tmp_path, monkeypatch):
    """Point the Hub's client at a server of ours, with an empty download cache."""
    server, constants = FakeHub(saved("gpt2")), huggingface_hub.constants
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it keeps an endpoint
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("TQDM_POSITION", "-1")  # draw bars though stderr is no terminal
    yield server
    server.close()


def test_a_download_shows_progress_and_then_loads_with_no_request(fake_hub, capsys):
    first, _ = load("book/tiny")
    assert "model.safetensors" in capsys.readouterr().err
    fake_hub.requests = 0
    again, tokenizer = load("book/tiny")
    assert fake_hub.requests == 0 and capsys.readouterr().err == ""
    assert_close(again.state_dict(), first.state_dict())
    assert tokenizer.encode("3 1 4") == [3, 1, 4]


def test_a_download_draws_no_bar_into_the_site(fake_hub, capsys, monkeypatch):
    monkeypatch.setenv("MHA_LAB_STATIC", "1")
    capsys.readouterr()
    load("book/tiny")
    assert fake_hub.requests and capsys.readouterr().err == ""


@pytest.mark.parametrize("have", [[], ["model.safetensors"]])
def test_an_interrupted_download_is_finished(fake_hub, have):
    for file in ["config.json", *have]:
        huggingface_hub.hf_hub_download("book/tiny", file)
    assert load("book/tiny")[1].encode("3 1 4") == [3, 1, 4]


@pytest.fixture
def no_waiting(monkeypatch):
    """The Hub's client sleeps between its retries."""
    clock = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)


@pytest.mark.parametrize("statuses", [[429], [429, 429, 503]])
def test_a_busy_hub_is_asked_again(fake_hub, no_waiting, statuses):
    fake_hub.statuses = list(statuses)
    assert load("book/tiny")[1].encode("3 1 4") == [3, 1, 4]
    assert not fake_hub.statuses


def test_a_hub_out_of_reach_is_an_oserror_unless_the_model_is_on_disk(
    fake_hub, no_waiting
):
    load("book/tiny")
    fake_hub.close()
    load("book/tiny")
    with pytest.raises(OSError, match="connect"):
        load("book/other")


def test_a_misspelt_name_is_not_blamed_on_the_network(fake_hub):
    with pytest.raises(OSError, match="book/tinny is not a local folder"):
        load("book/tinny")


def test_bad_arguments_fail_before_any_request(fake_hub, saved, tmp_path):
    with pytest.raises(ValueError, match="backend must be one of"):
        load("book/tiny", backend="flash")
    with pytest.raises(TypeError, match="Hub name"):
        load(None)
    with pytest.raises(ValueError, match="empty"):
        load("")
    for missing in (tmp_path / "gone", "./not/here"):
        with pytest.raises(FileNotFoundError, match="There is no folder"):
            load(missing)
    with pytest.raises(FileNotFoundError, match="no config.json"):
        load(tmp_path)
    assert fake_hub.requests == 0


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5"])
def test_a_folder_with_no_tokenizer_says_so(saved, tmp_path, family):
    for file in ("config.json", "model.safetensors"):
        shutil.copy(saved(family) / file, tmp_path)
    with pytest.raises(OSError, match="no usable tokenizer"):
        load(tmp_path)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.mark.parametrize("fault", ["cut short", "Git LFS pointer"])
@pytest.mark.parametrize(
    "name", ["model.safetensors", "pytorch_model.bin", "tokenizer.json", "config.json"]
)
def test_a_damaged_file_is_named(saved, tmp_path, name, fault):
    shutil.copytree(saved("gpt2"), tmp_path, dirs_exist_ok=True)
    file = tmp_path / name
    if name == "pytorch_model.bin":
        torch.save(load(tmp_path)[0].state_dict(), file)
        (tmp_path / "model.safetensors").unlink()
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2] if fault == "cut short" else POINTER)
    with pytest.raises(OSError, match=f"{name}' is (a )?{fault}"):
        load(tmp_path)


def test_a_damaged_download_is_named_and_deleting_it_helps(fake_hub, tmp_path):
    load("book/tiny")
    [file] = tmp_path.glob("*/snapshots/*/model.safetensors")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(OSError, match="model.safetensors' is cut short") as error:
        load("book/tiny")
    os.remove(str(error.value).split("Delete '")[1].split("'")[0])
    load("book/tiny")


@pytest.mark.parametrize("key", ["tie_word_embeddings", "is_causal"])
def test_a_flag_saved_as_a_string_is_named(saved, tmp_path, key):
    config = json.loads((saved("llama") / "config.json").read_text())
    shutil.copytree(saved("llama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(config | {key: "false"}))
    with pytest.raises(TypeError, match=f"{key} must be True or False"):
        load(tmp_path)


@pytest.mark.slow
def test_without_transformers_the_error_names_the_extra():
    code = "import sys; sys.modules['transformers'] = None; import mha_lab.pretrained"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert b"ImportError" in result.stderr and b"`models`" in result.stderr


def test_an_old_transformers_is_refused_with_the_version_needed(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.6")
    with pytest.raises(ImportError, match="transformers 5.15 or later, but 4.57.6"):
        runpy.run_path(inspect.getfile(sys.modules["mha_lab.pretrained"]))


@pytest.mark.slow
def test_it_needs_no_ipython(saved):
    code = (
        "import sys; sys.modules['IPython'] = None; "
        "from mha_lab.pretrained import load; load(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, saved("gpt2")], check=True)
