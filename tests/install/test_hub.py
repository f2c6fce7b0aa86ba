"""Downloads of the built-in handlers' models, from a stand-in hub on loopback."""

import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import constants

from streamproc import SetupError, _hub
from streamproc_speech._whisper.checkpoint import load_checkpoint
from streamproc_tracking._detectors.checkpoint import find

FIRST, SECOND = "1" * 40, "2" * 40
DETECTOR = {
    "config.json": {"model_type": "detr"},
    "preprocessor_config.json": {"size": {"height": 96, "width": 64}},
    "model.safetensors": "weights",
}


class Files(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, (*_, revision, name) = self.server, self.path.split("/")
        hub.asked.append(name)
        commit = hub.head if revision == "main" else revision
        # The main branch moves on after the first request.
        hub.head = SECOND
        body = json.dumps(hub.files.get(name)).encode()
        status, code = hub.refusal or ((200, "") if name in hub.files else (404, "EntryNotFound"))
        self.send_response(status)
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit, "X-Error-Code": code}
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.files, server.asked, server.head, server.refusal = dict(DETECTOR), [], FIRST, None
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def names(folder):
    return {file.name for file in folder.iterdir()}


@pytest.mark.parametrize("best", ["model.safetensors", "pytorch_model.bin"])
def test_a_model_comes_from_one_commit_in_one_format_and_then_from_the_cache(hub, best):
    hub.files = {"config.json": {}, best: 1, "pytorch_model.bin": 2, "tf_model.h5": 3}
    folder = _hub.model_folder("some/model", _hub.WEIGHTS, ["absent.json"])
    assert (folder.name, names(folder)) == (FIRST, {"config.json", best})
    hub.asked.clear()
    assert _hub.model_folder("some/model", _hub.WEIGHTS, ["absent.json"]) == folder
    assert hub.asked == []


def test_a_shard_that_the_cache_lacks_is_fetched(hub):
    shards = {f"model-0000{number}-of-00002.safetensors": number for number in (1, 2)}
    index = {"weight_map": dict(zip("ab", shards, strict=True))}
    hub.files = {"config.json": {}, "model.safetensors.index.json": index, **shards}
    folder = _hub.model_folder("some/model", _hub.WEIGHTS)
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert names(_hub.model_folder("some/model", _hub.WEIGHTS)) == set(hub.files)


def test_a_detector_whose_weights_alone_are_in_the_cache_gets_its_own_preprocessing(hub):
    assert names(_hub.model_folder("some/model", _hub.WEIGHTS)) == {"config.json", "model.safetensors"}
    assert find("some/model").fixed == (96, 64)


def test_a_partial_cache_is_an_error_while_the_hub_cannot_complete_it(hub, monkeypatch):
    _hub.model_folder("some/model", _hub.WEIGHTS)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match=r"preprocessor_config\.json .*offline"):
        find("some/model")


@pytest.mark.parametrize("load", [find, load_checkpoint])
@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401, "GatedRepo"), "is gated.*HF_TOKEN"),
        ((403, "GatedRepo"), "is gated.*HF_TOKEN"),
        ((401, "RepoNotFound"), "private.*HF_TOKEN"),
    ],
)
def test_a_model_that_needs_a_token_says_so(hub, load, refusal, message):
    hub.refusal = refusal
    with pytest.raises(SetupError, match=message):
        load("some/model")


def test_weights_are_not_fetched_for_a_model_that_is_no_whisper(hub):
    with pytest.raises(SetupError, match="not a Whisper checkpoint"):
        load_checkpoint("some/model")
    assert set(hub.asked) == {"config.json"}
