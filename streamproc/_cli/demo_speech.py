"""The speech half of `streamproc demo`: a synthesised clip, played as if into a microphone."""

import importlib.util
import secrets
import sys
from pathlib import Path
from typing import Any

from streamproc._cli.captions import Captions
from streamproc.errors import SetupError
from streamproc.media._audio import audio


def run(client: Any) -> None:
    captions = Captions()

    def show(result: dict[str, Any]) -> None:
        captions.update("clip", result["interim"], " " * 17)
        for segment in result["final"]:
            captions.write(
                f"  {segment['start']:4.1f} - {segment['end']:4.1f} s  {segment['text']}\n", sys.stdout
            )

    try:
        with client.session("speech", f"demo-{secrets.token_hex(4)}") as session:
            # Only a terminal shows the captions forming, so only there is real time worth the wait.
            for result in session.map(audio(clip(), chunk=0.1, realtime=sys.stderr.isatty())):
                show(result)
        show(session.final)
    finally:
        captions.close()


def clip() -> Path:
    # Found without importing the package, which would load torch into the client.
    spec = importlib.util.find_spec("streamproc_speech")
    if spec is None or spec.origin is None:
        raise SetupError("streamproc_speech is missing from this install")
    return Path(spec.origin).with_name("sample.ogg")
