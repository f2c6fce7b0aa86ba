"""The speech handler's results as plain text, SubRip, WebVTT or JSON lines. It imports no model code."""

import html
import json
import math
from typing import Any

from streamproc_speech._subtitles import lines
from streamproc_speech._subtitles.cues import Cue, CuePlanner

FORMATS = ("txt", "srt", "vtt", "jsonl")
#: The formats that are cut from word times, and so want the option `words`.
SUBTITLES = ("srt", "vtt")

Segment = dict[str, Any]


class SegmentTimeline:
    """Puts one stream's segments in order of time, or with `cues` the subtitles cut from them.

    A channel's segments can become final before another's earlier ones, so some wait for a later result.
    """

    def __init__(self, cues: bool = False) -> None:
        self._cuts_cues = cues
        self._channels: dict[int | None, CuePlanner] = {}
        self._waiting: list[Segment] = []

    def add(self, result: dict[str, Any]) -> list[Segment]:
        for segment in result["final"]:
            if not self._cuts_cues:
                self._waiting.append(segment)
                continue
            if (channel := segment.get("channel")) not in self._channels:
                self._channels[channel] = CuePlanner(indent=len(_label("vtt", segment)))
            self._keep(channel, self._channels[channel].add(segment))
        if "settled" not in result:
            return self._release(math.inf)
        return self._settle(result["settled"])

    def finish(self) -> list[Segment]:
        return self._settle(math.inf)

    def _settle(self, seconds: float) -> list[Segment]:
        for channel, cues in self._channels.items():
            self._keep(channel, cues.settle(seconds))
        return self._release(min([seconds, *(cues.next_start for cues in self._channels.values())]))

    def _keep(self, channel: int | None, cues: list[Cue]) -> None:
        self._waiting += [cue._asdict() | ({} if channel is None else {"channel": channel}) for cue in cues]

    def _release(self, before: float) -> list[Segment]:
        self._waiting.sort(key=lambda segment: (segment["start"], segment.get("channel", 0)))
        ready = [segment for segment in self._waiting if segment["start"] < before]
        del self._waiting[: len(ready)]
        return ready


def header(format: str) -> str:
    return "WEBVTT\n\n" if format == "vtt" else ""


def entry(format: str, number: int, segment: Segment) -> str:
    """What a file gets for the `number`th thing that a `SegmentTimeline` gave, counted from 1."""
    if format == "jsonl":
        return json.dumps(segment, ensure_ascii=False) + "\n"
    label = _label(format, segment)
    if format == "txt":
        return label + " ".join(segment["text"].split()) + "\n"
    text = "\n".join(lines.lines(segment["text"], len(label)))
    start, end = _clock(segment["start"]), _clock(segment["end"])
    if format == "vtt":
        return f"{start} --> {end}\n{label}{html.escape(text, quote=False)}\n\n"
    # SubRip has no escapes, and players read angle brackets as tags.
    text = text.replace("<", "\u2039").replace(">", "\u203a")
    return f"{number}\n{start.replace('.', ',')} --> {end.replace('.', ',')}\n{label}{text}\n\n"


def _label(format: str, segment: Segment) -> str:
    if "channel" not in segment:
        return ""
    return f"<v Channel {segment['channel']}>" if format == "vtt" else f"[Channel {segment['channel']}] "


def _clock(seconds: float) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}.{milliseconds:03}"
