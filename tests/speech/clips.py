"""The synthesised sample clip, and ways to dress it up and send it."""

import functools
import re

import av
import numpy as np

from streamproc.media import audio
from streamproc_demo._captions import clip

MODEL = "openai/whisper-tiny"
RATE = 16000
SENTENCES = [
    "the morning train to the coast leaves from platform 4",
    "please keep your ticket with you until the end of the journey",
    "no no no that is the wrong door",
]
TEXT = " ".join(SENTENCES)
#: Where the synthesiser put each sentence, in seconds.
TIMES = [(0.3, 3.75), (4.55, 7.45), (8.25, 10.55)]


@functools.cache
def samples():
    return np.frombuffer(b"".join(audio(clip())), "<i2")


def sentence(number):
    start, end = TIMES[number]
    return samples()[int(start * RATE) : int(end * RATE)]


def silence(seconds):
    return np.zeros(int(seconds * RATE), "<i2")


def pcm(*parts):
    return np.concatenate(parts).astype("<i2").tobytes()


def chunks(data, size):
    return [data[first : first + size] for first in range(0, len(data), size)]


def plain(text):
    return " ".join(re.findall(r"\w+", text.lower().replace("four", "4")))


def said(segments):
    return plain(" ".join(segment["text"] for segment in segments))


def finals(results):
    return [segment for result in results for segment in result["final"]]


def transcribe(client, frames, **options):
    with client.session("speech", options={"interim": False} | options) as session:
        results = list(session.map(frames))
    return finals([*results, session.final])


def write(path, mono, codec, rate=RATE, layout="mono", picture=False):
    """Encode 16 kHz samples with FFmpeg, or write only a picture if there are none."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("mpeg4", rate=1, width=32, height=32) if picture else None
        sound = container.add_stream(codec, rate=rate, layout=layout) if codec else None
        if video:
            image = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), format="rgb24")
            container.mux(video.encode(image) + video.encode(None))
        if sound:
            container.mux(sound.encode(frame(mono)) + sound.encode(None))
    return path


def resampled(mono, rate):
    """By FFmpeg, so that the handler's resampler is not checked against itself."""
    resampler = av.AudioResampler("s16", "mono", rate)
    frames = resampler.resample(frame(mono)) + resampler.resample(None)
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def decode(intake, data, flush=False):
    """The slices of mixed samples that a frame gives."""
    return [
        tracks[0]
        for tracks in intake.decode(intake.unpack(data, flush))
        if isinstance(tracks, list) and tracks
    ]


def companded(mono, law):
    encoder = av.CodecContext.create(f"pcm_{law}", "w")
    encoder.sample_rate, encoder.layout, encoder.format = RATE, "mono", "s16"
    return b"".join(bytes(packet) for packet in encoder.encode(frame(mono)))


def frame(mono):
    frame = av.AudioFrame.from_ndarray(np.array(mono)[None], format="s16", layout="mono")
    frame.rate, frame.pts = RATE, 0
    return frame
