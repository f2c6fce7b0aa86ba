"""The options that a stream keeps, and the checks on them."""

from dataclasses import dataclass

from streamproc import BadOptions
from streamproc_speech._segmenting.windows import LONG_LATENCY_S
from streamproc_speech._whisper.vocabulary import Vocabulary

# The longest prompt and left context leave a window's text over a third of the decoder's 448 positions.
_PROMPT_TOKENS = 160


@dataclass(slots=True)
class SpeechOptions:
    #: None detects the language, and follows its changes.
    language: str | None
    task: str
    prompt: str
    latency: float
    pause_s: float
    vad_threshold: float
    interim: bool
    words: bool
    beams: int
    split_channels: bool = False
    details: bool = False

    @property
    def standalone(self) -> bool:
        """Whether windows are long enough to need no left context, and so can be decoded side by side."""
        return self.latency >= LONG_LATENCY_S


def within(name: str, value: float, lowest: int, highest: int) -> None:
    if not lowest <= value <= highest:
        raise BadOptions(f"{name} must be from {lowest} to {highest}, not {value}")


def among(name: str, value: str, allowed: list[str]) -> None:
    if value not in allowed:
        raise BadOptions(f"{name} {value[:40]!r} is not supported; use one of: {', '.join(allowed)}")


def fitting_prompt(prompt: str, trim: bool, vocabulary: Vocabulary) -> str:
    """The prompt, or with `trim` as much of its end as fits."""
    end = prompt[-32 * _PROMPT_TOKENS :]
    tokens = vocabulary.encode(end)
    if end == prompt and len(tokens) <= _PROMPT_TOKENS:
        return prompt
    if not trim:
        raise BadOptions(f"prompt is over the limit of {_PROMPT_TOKENS} tokens (about 100 English words)")
    # A few tokens are left free, since a word that is cut may be spelled with more of them.
    return "".join(word.text for word in vocabulary.words(tokens[4 - _PROMPT_TOKENS :], "")).strip()


def language_code(language: str | None, vocabulary: Vocabulary) -> str | None:
    """Whisper's code for a tag such as "pt-BR". Without one, the checkpoint's, or None to detect it."""
    if not language or language == "auto":
        return vocabulary.default_language
    code = language.lower().replace("_", "-").partition("-")[0]
    among("language", code, sorted(vocabulary.languages) if vocabulary.multilingual else ["en"])
    return code
