"""Text to tokens and back, and the tokens that steer Whisper."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

from streamproc import SetupError
from streamproc_speech._whisper.checkpoint import WhisperCheckpoint

_WRITTEN_WITHOUT_SPACES = frozenset({"ja", "lo", "my", "th", "yue", "zh"})
_MAX_TOKENS_PER_CHARACTER = 4
# Broken characters, and control codes that a terminal would obey.
_UNREADABLE = re.compile("[\ufffd\x00-\x08\x0e-\x1f\x7f-\x9f]")

# Punctuation that belongs to the word after it.
_OPENING = re.compile(" ?[(\\[\u00a1\u00bf\u300c\u300e\uff08]| [\"'\u00ab\u201c\u201e$\u00a3]")


@dataclass(slots=True)
class WordTokens:
    #: With its leading space and its punctuation.
    text: str = ""
    #: The places of its tokens in the text, and of those among them that are not just punctuation.
    tokens: list[int] = field(default_factory=list)
    spoken: list[int] = field(default_factory=list)


class Vocabulary:
    def __init__(self, checkpoint: WhisperCheckpoint) -> None:
        self._tokenizer = checkpoint.tokenizer
        # A prompt that spells out a control token is still only text.
        self._tokenizer.encode_special_tokens = True
        self._piece = functools.lru_cache(maxsize=2**14)(self._decode)
        self.end = self._control("endoftext")
        self.start = self._control("startoftranscript")
        self.previous = self._control("startofprev")
        self.no_speech = self._control("nospeech", "nocaptions")
        self._no_timestamps = self._control("notimestamps")
        self._tasks = {task: self._control(task) for task in ("transcribe", "translate")}
        self.language_tokens = range(self.start + 1, self._tasks["translate"])
        self.languages = {self.language(token): token for token in self.language_tokens}
        english_only = checkpoint.config["vocab_size"] == 51864
        self.multilingual: bool = checkpoint.generation.get("is_multilingual", not english_only)
        #: For a stream that names none. A language of None is detected.
        self.default_language, self.default_task = (
            self._defaults(checkpoint) if self.multilingual else ("en", "transcribe")
        )
        suppressed = checkpoint.generation.get("suppress_tokens") or checkpoint.config.get("suppress_tokens")
        self.suppressed: list[int] = [token for token in suppressed or [] if 0 <= token < self.end]

    def _defaults(self, checkpoint: WhisperCheckpoint) -> tuple[str | None, str]:
        """The language and task that a fine-tune names, or that an older one forces as its first tokens."""
        generation = checkpoint.generation
        forced = {token for _, token in generation.get("forced_decoder_ids") or []}
        if not forced:
            forced = {token for _, token in checkpoint.config.get("forced_decoder_ids") or []}
            # OpenAI's multilingual models force English in config.json, and many fine-tunes inherit that.
            forced.discard(self.languages.get("en"))
        task = generation.get("task") or ("translate" if self._tasks["translate"] in forced else "transcribe")
        codes = (code for code, token in self.languages.items() if token in forced)
        name = generation.get("language") or next(codes, None)
        if name and (name := str(name).lower().strip("<|>")) not in self.languages:
            # Imported only for a language's full name, because it takes seconds.
            from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

            name = TO_LANGUAGE_CODE.get(name, name)
        if task not in self._tasks or (name and name not in self.languages):
            raise SetupError(
                f"generation_config.json has a language or task that Whisper lacks: {name}, {task}"
            )
        return name, task

    def _control(self, *names: str) -> int:
        for name in names:
            token: int | None = self._tokenizer.token_to_id(f"<|{name}|>")
            if token is not None:
                return token
        raise SetupError(f"the model's tokenizer is not Whisper's: it lacks <|{names[0]}|>")

    def language(self, token: int) -> str:
        return str(self._tokenizer.id_to_token(token))[2:-2]

    def opening(self, language: str, task: str) -> list[int]:
        """The tokens that come just before the text."""
        if not self.multilingual:
            return [self.start, self._no_timestamps]
        return [self.start, self.languages[language], self._tasks[task], self._no_timestamps]

    def encode(self, text: str) -> list[int]:
        if not text.strip():
            return []
        tokens = self._tokenizer.encode(" " + text.strip(), add_special_tokens=False).ids
        return [token for token in tokens if token < self.end]

    def _decode(self, *tokens: int) -> tuple[str, bool, bool]:
        """The tokens' readable text, whether its last character is whole, and whether any of it is spoken."""
        raw: str = self._tokenizer.decode(tokens)
        text = _UNREADABLE.sub("", raw)
        return text, not raw.endswith("\ufffd"), any(unicodedata.category(each)[0] in "LMN" for each in text)

    def words(self, tokens: Sequence[int], language: str, continues: bool = False) -> list[WordTokens]:
        """Where the tokens continue other text, whatever belongs to that text's last word is left out."""
        words: list[WordTokens] = []
        first = 0
        for stop in range(1, len(tokens) + 1):
            piece, whole, spoken = self._piece(*tokens[first:stop])
            if not whole and stop - first < _MAX_TOKENS_PER_CHARACTER:
                continue
            places, first = range(first, stop), stop
            spaced = piece.startswith(" ") or bool(words and words[-1].text.endswith(" "))
            starts = _OPENING.match(piece) or (spoken and (spaced or language in _WRITTEN_WITHOUT_SPACES))
            if not words and (not piece or (continues and not starts and not spaced)):
                continue
            if not words or (starts and words[-1].spoken):
                words.append(WordTokens())
            words[-1].text += piece
            words[-1].tokens += places
            words[-1].spoken += places if spoken else []
        if len(words) > 1 and not words[-1].spoken:
            words[-2].text += words[-1].text
        return [word for word in words if word.spoken]
