"""A stream's state is bounded, and survives."""

import zlib
from pathlib import Path

import pytest

import streamproc
from streamproc._protocol import codec
from tests.speech import by_hand, clips
from tests.speech.clips import SENTENCES, TEXT, chunks, pcm, said, sentence, silence

VERSION_1 = Path(__file__).with_name("snapshot_v1.msgpack")
VERSION_2 = Path(__file__).with_name("snapshots_v2.msgpack.zz")


@pytest.mark.slow
def test_a_killed_worker_loses_and_repeats_no_word_of_a_browsers_recording(server, client, tmp_path):
    data = clips.write(tmp_path / "a.webm", clips.samples(), "libopus", 48000).read_bytes()
    frames = chunks(data, len(data) // 43)
    undisturbed = clips.transcribe(client, frames)
    with streamproc.connect(server.url) as client, client.session("speech") as session:
        # After the first sentence became final, and in the middle of the second.
        results = list(session.map(frames[:24]))
        assert said(clips.finals(results)) == SENTENCES[0]
        server.kill_worker()
        results += session.map(frames[24:])
    assert clips.finals([*results, session.final]) == undisturbed
    assert said(undisturbed) == TEXT


def test_a_stream_restored_before_every_frame_gives_the_same_segments(handler):
    frames = chunks(pcm(clips.resampled(clips.samples()[70000:], 22050)), 15001)

    def run(restoring):
        stream = by_hand.open_stream(handler, sample_rate=22050, interim=False, prompt="Rail travel.")
        results = []
        for frame in [*frames, {"flush": True}]:
            if restoring:
                stream.state = handler.restore(codec.decode(codec.encode(handler.snapshot(stream.state))))
            stream._checkpoint = False
            results.append(by_hand.finish(handler.process(stream, frame)))
            assert stream._checkpoint == bool(results[-1]["final"])
        return results

    assert said(clips.finals(restored := run(True))) == " ".join(SENTENCES[1:])
    assert restored == run(False)


def test_the_first_releases_snapshot_still_opens(handler):
    """It has a minute of silence, the second sentence, a pause, and 0.75 s of the third sentence."""
    stream = by_hand.open_stream(handler)
    stream.state = handler.restore(codec.decode(VERSION_1.read_bytes()))
    rest = pcm(sentence(2)[12000:], silence(1))
    (segment,) = by_hand.finish(handler.process(stream, rest))["final"]
    assert said([segment]) == SENTENCES[2]
    assert segment["start"] == pytest.approx(63.9, abs=0.3)


def holds(kept, stored):
    """Whether `kept` has every value that was stored, at any depth. It may have more fields."""
    if isinstance(stored, dict):
        return all(holds(kept[name], value) for name, value in stored.items() if name != "version")
    if isinstance(stored, list):
        return len(kept) == len(stored) and all(map(holds, kept, stored))
    return kept == stored


@pytest.mark.parametrize("container", ["raw", "wav", "flac", "mp3", "ogg", "webm"])
def test_a_snapshot_of_version_2_opens_whole_and_carries_on(handler, container):
    """Release 0.1.0 wrote each in the middle of a sentence, with the bytes that follow and its own text."""
    stored = codec.decode(zlib.decompress(VERSION_2.read_bytes()))[container]
    stream = by_hand.open_stream(handler)
    stream.state = handler.restore(stored["snapshot"])
    assert holds(handler.snapshot(stream.state), stored["snapshot"])
    results = [by_hand.finish(handler.process(stream, frame)) for frame in (stored["rest"], {"flush": True})]
    (segment,), (wanted,) = clips.finals(results), stored["final"]
    assert segment.keys() == wanted.keys()
    assert said([segment]) == said([wanted]) == SENTENCES[2]
    assert (segment["start"], segment["end"]) == pytest.approx((wanted["start"], wanted["end"]), abs=0.1)


@pytest.mark.slow
def test_state_does_not_grow_with_the_stream(toy):
    from streamproc_speech import Speech

    handler = Speech(model=str(toy))
    handler._whisper.positions = 130
    stream = by_hand.open_stream(handler, language="en", interim=False, beams=1)
    sizes = []
    for frame in chunks(pcm(*[clips.samples()] * 5, silence(60)), 32000):
        by_hand.finish(handler.process(stream, frame))
        sizes.append(len(codec.encode(handler.snapshot(stream.state))))
    # The open window of 6 s and the lead of 8.
    assert max(sizes) < 15 * 32000
