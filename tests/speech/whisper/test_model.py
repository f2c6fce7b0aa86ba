"""The network against transformers' own, and the layout for CUDA against the one for CPUs."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import streamproc
from streamproc_speech import Speech
from streamproc_speech._whisper.checkpoint import load_checkpoint
from streamproc_speech._whisper.decoder import WhisperDecoder
from streamproc_speech._whisper.encoder import WhisperEncoder
from streamproc_speech._whisper.graphed import GraphedDecoder
from streamproc_speech._whisper.layers import WhisperWeights
from streamproc_speech._whisper.model import Whisper
from streamproc_speech._whisper.step import (
    CHOICES,
    LOG_PROBABILITIES,
    TOKENS,
    DecoderStep,
)
from streamproc_speech._whisper.vocabulary import Vocabulary
from tests.speech import by_hand, clips
from tests.speech.clips import pcm, sentence
from tests.tracking.detectors.test_checkpoints import operations_of


def predictions(whisper, windows, rows):
    """Openings of uneven lengths, a step of some rows, then two beams beside a guess, then long texts."""
    start = whisper.vocabulary.start
    a, b, c = rows
    whisper.encode(windows, rows)
    beams = np.array([[1, 1, 1, 0], [1, 0, 0, 1]], bool)
    batches = [
        [
            DecoderStep.chain(a, 0, [start, 5, 6, 7, 8], 3),
            DecoderStep.chain(b, 0, [start]),
            DecoderStep.chain(c, 0, [start] * 7),
        ],
        [
            DecoderStep.chain(b, 1, [11]),
            replace(DecoderStep.chain(a, 5, [12]), hidden=np.arange(90)[None] > 40),
        ],
        [DecoderStep.chain(c, 7, [13, 14, 15, 16, 17], 5), DecoderStep(b, 2, [18, 19], beams, 2)],
        [DecoderStep.chain(a, 6, list(range(270)), 40), DecoderStep.chain(b, 4, list(range(40)), 2)],
        [DecoderStep.chain(a, 276, [3]), DecoderStep.chain(c, 12, [4])],
    ]
    return np.concatenate([lines for batch in batches for lines in whisper.step(batch)])


def test_the_fixed_shapes_of_cuda_graphs_give_the_cpu_layouts_results(toy):
    windows = [sentence(0), sentence(2)[:9000], clips.samples()]
    ragged = predictions(Whisper(str(toy), "cpu", 3, True, graphs=False), windows, [0, 1, 2])
    fixed = Whisper(str(toy), "cpu", 6, True, graphs=True)
    assert fixed.fixed_shapes
    # What an earlier window left in a row must not show.
    fixed._decoder._written.fill_(torch.inf)
    fixed._decoder.memory.pairs.fill_(torch.inf)
    np.testing.assert_allclose(predictions(fixed, windows, [4, 0, 2]), ragged, atol=2e-3)


@pytest.mark.parametrize("fault", ["stale inputs", "NaN", "one size"])
def test_graphs_that_differ_from_the_plain_model_are_not_used(toy, monkeypatch, caplog, fault):
    def capture(body, *examples, sizes):
        def replay(*inputs):
            if fault == "stale inputs":
                return body(*(torch.stack([example] * len(inputs[0])) for example in examples))
            outputs = body(*inputs)
            return outputs * torch.nan if fault == "NaN" else outputs + (len(outputs) == 2)

        return replay

    monkeypatch.setattr("streamproc_speech._whisper.graphed.Graphed", capture)
    checked, plain = (Whisper(str(toy), "cpu", 3, True, graphs) for graphs in (True, False))
    assert not checked.fixed_shapes
    assert [record.levelname for record in caplog.records if "without graphs" in record.message] == [
        "WARNING"
    ]
    got, wanted = (predictions(each, [sentence(2)] * 3, [0, 1, 2]) for each in (checked, plain))
    np.testing.assert_array_equal(got, wanted)


def test_the_padding_is_encoded_once_for_each_version_of_a_checkpoint(toy, tmp_path, monkeypatch):
    encode, encodes = WhisperEncoder._encode_padding, []
    monkeypatch.setattr(WhisperEncoder, "_encode_padding", lambda *args: encodes.append(1) or encode(*args))
    monkeypatch.setenv("STREAMPROC_CACHE", str(tmp_path / "cache"))
    folder, results = shutil.copytree(toy, tmp_path / "model"), []

    def encodes_after_a_start():
        results.append(predictions(Whisper(str(folder), "cpu", 3, True, False), [sentence(2)] * 3, [0, 1, 2]))
        return len(encodes)

    assert [encodes_after_a_start(), encodes_after_a_start()] == [1, 1]
    (saved,) = (tmp_path / "cache" / "speech").iterdir()
    saved.write_bytes(saved.read_bytes()[:-10])
    assert [encodes_after_a_start(), encodes_after_a_start()] == [2, 2]
    os.utime(folder / "model.safetensors", (1, 1))
    assert encodes_after_a_start() == 3
    # Nothing can be written under a file.
    monkeypatch.setenv("STREAMPROC_CACHE", str(saved))
    assert encodes_after_a_start() == 4
    assert all(np.array_equal(each, results[0]) for each in results)


def test_the_graphs_bodies_neither_wait_nor_copy_in_half_precision(toy, monkeypatch):
    """The meta device stands in for a GPU."""
    bodies = []

    def capture(body, *examples, sizes):
        batch = [torch.stack([example] * sizes[-1]) for example in examples]
        bodies.append(operations_of(lambda inputs: body(*inputs), batch))

    monkeypatch.setattr("streamproc_speech._whisper.graphed.Graphed", capture)
    monkeypatch.setattr(WhisperWeights, "dtype", torch.float16)
    checkpoint = load_checkpoint(str(toy))
    weights = WhisperWeights(checkpoint.weights, torch.device("meta"))
    GraphedDecoder(WhisperDecoder(weights, checkpoint.config, Vocabulary(checkpoint), 2), weights.device)
    assert len(bodies) == 4
    assert all(bodies)


def test_attention_never_goes_through_cudnn(handler, monkeypatch):
    attention, allowed = torch.nn.functional.scaled_dot_product_attention, set()

    def watch(*args):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*args)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watch)
    handler._whisper.encode([sentence(2)[:9000]], [0])
    handler._whisper.step([DecoderStep.chain(0, 0, [handler._whisper.vocabulary.start])])
    assert allowed == {False}


def test_beams_in_one_row_do_not_see_each_other(toy):
    whisper = Whisper(str(toy), "cpu", 3, True, graphs=False)
    start = whisper.vocabulary.start
    whisper.encode([sentence(2)] * 3, [0, 1, 2])
    apart = whisper.step([DecoderStep.chain(0, 0, [start, 5, 7]), DecoderStep.chain(1, 0, [start, 6, 8])])
    whisper.step([DecoderStep(2, 0, [start, 5, 6], np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], bool))])
    (together,) = whisper.step(
        [DecoderStep(2, 3, [7, 8], np.array([[1, 1, 0, 1, 0], [1, 0, 1, 0, 1]], bool), 2)]
    )
    np.testing.assert_allclose(together, np.concatenate(apart), atol=1e-3)


@pytest.mark.parametrize("bands", [80, 128])
def test_the_network_agrees_with_transformers(tmp_path, bands):
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    from benchmarks.speech.random_model import write

    write(tmp_path, "toy", init_std=0.2, num_mel_bins=bands)
    whisper = Whisper(str(tmp_path), "cpu", 1, reuse_padding=False, graphs=False)
    tokens = [whisper.vocabulary.start, 20, 30, 40]
    whisper.encode([sentence(0)], [0])
    ours = np.concatenate(
        whisper.step([DecoderStep.chain(0, 0, tokens[:3], 3)])
        + whisper.step([DecoderStep.chain(0, 3, tokens[3:])])
    )

    features = WhisperFeatureExtractor(bands)(sentence(0) / 32768, sampling_rate=16000, return_tensors="pt")
    model = WhisperForConditionalGeneration.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        logits = model(features.input_features, decoder_input_ids=torch.tensor([tokens])).logits[0]
    score, token = logits[:, : whisper.vocabulary.end + 1].log_softmax(-1).topk(CHOICES)
    assert ours[:, TOKENS].tolist() == token.tolist()
    np.testing.assert_allclose(ours[:, LOG_PROBABILITIES], score, atol=0.02)


def test_reused_padding_gives_the_text_of_a_full_window(handler):
    def run(speech):
        stream = by_hand.open_stream(speech, interim=False)
        by_hand.finish(speech.process(stream, pcm(sentence(1))))
        return [segment["text"] for segment in by_hand.finish(speech.close(stream))["final"]]

    assert run(handler) == run(Speech(model=clips.MODEL, rows=1, reuse_padding=False, graphs=True)) != []


def test_without_the_x86_kernels_the_results_are_the_same(toy, monkeypatch):
    def run():
        return predictions(Whisper(str(toy), "cpu", 3, True, False), [sentence(2)] * 3, [0, 1, 2])

    packed = run()
    monkeypatch.setattr("streamproc_speech._whisper.layers._has_half_weight_kernel", lambda: False)
    monkeypatch.setattr("streamproc_speech._whisper.logits._has_int8_kernel", lambda: False)
    np.testing.assert_allclose(run(), packed, atol=0.02)


def test_an_english_only_checkpoint_in_pickled_weights(toy, tmp_path):
    import safetensors.torch

    folder = shutil.copytree(toy, tmp_path / "english")
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    (folder / "generation_config.json").write_text(json.dumps({"is_multilingual": False}))
    speech = Speech(model=str(folder))
    assert speech.open().options.language == "en"
    with pytest.raises(streamproc.BadOptions, match="'de' is not supported; use one of: en"):
        speech.open(language="de")


@pytest.mark.parametrize(
    ("generation", "forced_in_config", "defaults"),
    [
        ({"language": "german", "task": "translate"}, None, ("de", "translate")),
        ({"language": "<|en|>"}, None, ("en", "transcribe")),
        ({"forced_decoder_ids": [[1, 503], [2, 504]]}, None, ("de", "translate")),
        ({}, [[1, 503], [2, 505]], ("de", "transcribe")),
        # As OpenAI's multilingual models, and fine-tunes that cleared only the first.
        ({"forced_decoder_ids": [[1, None], [2, 505]]}, [[1, 502]], (None, "transcribe")),
        ({"forced_decoder_ids": None}, [[1, 502]], (None, "transcribe")),
    ],
)
def test_a_checkpoints_language_and_task_are_the_defaults(
    toy, tmp_path, generation, forced_in_config, defaults
):
    folder = shutil.copytree(toy, tmp_path / "tuned")
    config = json.loads((folder / "config.json").read_text()) | {"forced_decoder_ids": forced_in_config}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    speech = Speech(model=str(folder), rows=1)
    asked = [{}, {"language": "auto"}, {"language": "en", "task": "transcribe"}]
    got = [speech.open(**each).options for each in asked]
    assert [(each.language, each.task) for each in got] == [defaults, defaults, ("en", "transcribe")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"model_type": "bert"}', "not a Whisper checkpoint"),
        ("config.json", '{"model_type": "whisper"}', "config.json .* lacks"),
        ("generation_config.json", '{"language": "elvish"}', "language or task that Whisper lacks: elvish"),
        ("tokenizer.json", None, "no tokenizer"),
        ("model.safetensors", None, "no weights"),
        ("model.safetensors", "cut off", "cannot load the model"),
    ],
)
def test_a_broken_folder_gets_a_clear_line(toy, tmp_path, name, content, message):
    folder = shutil.copytree(toy, tmp_path / "broken")
    (folder / name).unlink()
    if content:
        (folder / name).write_text(content)
    with pytest.raises(streamproc.SetupError, match=message):
        Speech(model=str(folder))
