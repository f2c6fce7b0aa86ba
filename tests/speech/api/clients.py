"""The real clients, with only their URLs changed, and audio for the stand-in handler."""

import io
from contextlib import contextmanager

import av
import numpy as np
from deepgram import DeepgramClient, DeepgramClientEnvironment
from openai import OpenAI

KEY = "secret"


def openai(server, key=KEY):
    return OpenAI(base_url=f"{server.http}/v1", api_key=key, max_retries=0)


def deepgram(server, key=KEY):
    urls = DeepgramClientEnvironment(
        base=server.http, production=server.url, agent=server.url, agent_rest=server.http
    )
    return DeepgramClient(api_key=key, environment=urls)


@contextmanager
def listen(server, key=KEY, model="nova-3", query=None, **parameters):
    """`query` has the parameters for which the SDK has no argument."""
    options = {"additional_query_parameters": query or {}}
    with deepgram(server, key).listen.v1.connect(model=model, request_options=options, **parameters) as live:
        yield live


def checked(message):
    """The SDKs build messages unchecked, so check here that each has all that its type requires."""
    type(message).model_validate(message.model_dump(exclude_unset=True))
    return message


def seconds(*texts, size=32000):
    return b"".join(text.encode().ljust(size, b"\0") for text in texts)


def stereo(left, right):
    return np.stack([np.frombuffer(left, "i2"), np.frombuffer(right, "i2")], axis=1).tobytes()


def encoded(samples, format="wav", codec="pcm_s16le", layout="mono", rate=16000):
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.frombuffer(samples, "i2")[None], "s16", layout)
        frame.rate, frame.pts = 16000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
