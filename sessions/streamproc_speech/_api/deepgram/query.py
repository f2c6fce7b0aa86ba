"""The parameters of `/v1/listen`: which become options, which change nothing, and which are refused."""

import re
from dataclasses import dataclass
from typing import Any

from streamproc_speech._api.failures import bad_request

Query = list[tuple[str, str]]

#: Deepgram's names for the encodings of bare samples, and the handler's.
_BARE = {"linear16": "s16le", "linear32": "f32le", "mulaw": "mulaw", "alaw": "alaw"}
#: The handler finds these by their headers.
_COMPRESSED = ("flac", "opus", "ogg-opus", "mp3", "aac")

_USED = {
    *("encoding", "sample_rate", "channels", "multichannel"),
    *("language", "detect_language", "keyterm", "keywords"),
}
_USED_LIVE = {"interim_results", "utterance_end_ms", "endpointing", "vad_events"}
_USED_FOR_FILES = {"utterances", "utt_split", "paragraphs"}
#: These are accepted and ignored, since the server has one model with one style of text.
_WITHOUT_EFFECT = {
    *("model", "version", "tier", "tag", "extra", "mip_opt_out", "language_hint", "keyword_boost"),
    *("punctuate", "smart_format", "filler_words", "no_delay"),
}
#: These ask for features that this server lacks, so they are refused unless they are turned off.
_ONLY_IF_FALSE = {
    *("detect_entities", "diarize", "dictation", "measurements", "numerals", "profanity_filter", "redact"),
    *("summarize", "topics", "detect_topics", "intents", "sentiment", "paragraphs", "utterances"),
}


@dataclass(frozen=True)
class LiveQuery:
    options: dict[str, Any]
    #: The encoding, if the client named a compressed one.
    compressed: str | None
    vad_events: bool
    #: Whether a pause is marked with `speech_final`.
    endpointing: bool
    utterance_end_seconds: float | None


@dataclass(frozen=True)
class PrerecordedQuery:
    options: dict[str, Any]
    paragraphs: bool
    #: The pause that parts utterances, if they are wanted.
    utterance_gap_seconds: float | None


def live(query: Query) -> LiveQuery:
    given = _checked(query, _USED_LIVE)
    encoding = given.get("encoding", "linear16")
    if encoding not in (known := [*_BARE, *_COMPRESSED]):
        raise bad_request(f"the encoding {encoding[:40]!r} is not supported; use one of: {', '.join(known)}")
    options = _options(query) | _bare(given) | {"interim": _switch(given, "interim_results")}
    gap_ms = _number(given, "utterance_end_ms", 0)
    if gap_ms and not options["interim"]:
        raise bad_request("utterance_end_ms needs interim_results=true")
    if (endpointing := given.get("endpointing", "true").lower()) not in ("true", "false", "0"):
        options["endpointing"] = _number(given, "endpointing", 0) / 1000
    return LiveQuery(
        options,
        compressed=encoding if encoding in _COMPRESSED else None,
        vad_events=_switch(given, "vad_events"),
        endpointing=endpointing not in ("false", "0"),
        utterance_end_seconds=gap_ms / 1000 or None,
    )


def prerecorded(query: Query) -> PrerecordedQuery:
    # Applications often pass one set of parameters to both routes.
    given = _checked(query, _USED_FOR_FILES | _USED_LIVE)
    options = _options(query)
    if given.get("encoding") in _BARE and "sample_rate" in given:
        options |= _bare(given)
    if not re.fullmatch(r"[0-9]{0,6}\.?[0-9]{1,20}", gap := given.get("utt_split", "0.8")):
        raise bad_request(f"utt_split must be a number of seconds, not {gap[:40]!r}")
    paragraphs = _switch(given, "paragraphs") or _switch(given, "smart_format")
    return PrerecordedQuery(options, paragraphs, float(gap) if _switch(given, "utterances") else None)


def _checked(query: Query, used: set[str]) -> dict[str, str]:
    def supported(name: str, value: str) -> bool:
        if name in _ONLY_IF_FALSE - used:
            return value.lower() == "false"
        return name in used | _USED | _WITHOUT_EFFECT or (name, value) == ("alternatives", "1")

    if unsupported := [name[:40] for name, value in query if not supported(name, value)]:
        raise bad_request(f"not supported here: {', '.join(list(dict.fromkeys(unsupported))[:20])}")
    return dict(query)


def _options(query: Query) -> dict[str, Any]:
    """The handler's options that files and live audio have in common."""
    given = dict(query)
    language = given.get("language", "en")
    # `detect_language` may also name a language to choose from.
    detect = language == "multi" or given.get("detect_language", "false").lower() != "false"
    options: dict[str, Any] = {"language": "auto" if detect else language, "words": True, "details": True}
    if _switch(given, "multichannel"):
        options["split_channels"] = True
    if terms := _terms(query):
        options |= {"prompt": ", ".join(terms), "trim_prompt": True}
    return options


def _terms(query: Query) -> list[str]:
    terms = []
    for name, value in query:
        if name == "keyterm":
            terms.append(value.strip())
        elif name == "keywords":
            # A keyword may end in a weight. One below 0 asks to hear less of it, which a prompt cannot do.
            weight = re.search(r":(-?)[0-9.]+$", value)
            if not (weight and weight[1]):
                terms.append((value[: weight.start()] if weight else value).strip())
    return list(dict.fromkeys(filter(None, terms)))


def _bare(given: dict[str, str]) -> dict[str, Any]:
    rate, channels = _number(given, "sample_rate", 16000), _number(given, "channels", 1)
    return {
        "encoding": _BARE.get(given.get("encoding", ""), "s16le"),
        "sample_rate": rate,
        "channels": channels,
    }


def _switch(given: dict[str, str], name: str) -> bool:
    if (text := given.get(name, "false").lower()) not in ("true", "false"):
        raise bad_request(f"{name} is true or false, not {text[:40]!r}")
    return text == "true"


def _number(given: dict[str, str], name: str, default: int) -> int:
    if (text := given.get(name)) is None:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 9 and int(text) > 0):
        raise bad_request(f"{name} must be a whole number above 0, not {text[:40]!r}")
    return int(text)
