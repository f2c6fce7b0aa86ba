"""The built-in handlers' downloads, from a hub whose main branch moves on after the first request."""

import fnmatch

import huggingface_hub
import pytest

from streamproc_speech import _checkpoint as speech
from streamproc_tracking._detectors import checkpoint as tracking


@pytest.mark.parametrize("fetch", [speech._fetch, tracking._from_hub])
@pytest.mark.parametrize(
    "offered", [["model.safetensors", "pytorch_model.bin"], ["pytorch_model.bin", "tf_model.h5"]]
)
def test_a_model_comes_whole_from_one_commit_and_in_one_format(monkeypatch, tmp_path, fetch, offered):
    heads = iter(["first", "second", "third"])

    def snapshot_download(name, allow_patterns, revision=None):
        folder = tmp_path / (revision or next(heads))
        folder.mkdir(exist_ok=True)
        for file in "config.json", "tokenizer.json", *offered:
            if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns):
                (folder / file).write_text('{"model_type": "whisper"}')
        return folder

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda name, file: snapshot_download(name, [file]) / file
    )
    folder = fetch("some/model")
    assert folder == tmp_path / "first"
    assert {file.name for file in folder.iterdir()} == {"config.json", "tokenizer.json", offered[0]}
