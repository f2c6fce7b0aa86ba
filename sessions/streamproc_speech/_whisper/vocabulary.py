"""Text to tokens and back, and the tokens that steer Whisper."""

import re
import unicodedata
from collections.abc import Sequence

from streamproc import SetupError
from streamproc_speech._whisper.checkpoint import WhisperCheckpoint

_WRITTEN_WITHOUT_SPACES = frozenset({"ja", "lo", "my", "th", "yue", "zh"})
_MAX_TOKENS_PER_CHARACTER = 4
# Broken characters, and control codes that a terminal would obey.
_UNREADABLE = re.compile("[\ufffd\x00-\x08\x0e-\x1f\x7f-\x9f]")


class Vocabulary:
    def __init__(self, checkpoint: WhisperCheckpoint) -> None:
        self._tokenizer = checkpoint.tokenizer
        # A prompt that spells out a control token is still only text.
        self._tokenizer.encode_special_tokens = True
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
        suppressed = checkpoint.generation.get("suppress_tokens") or checkpoint.config.get("suppress_tokens")
        self.suppressed: list[int] = [token for token in suppressed or [] if 0 <= token < self.end]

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

    def words(self, tokens: Sequence[int], language: str, continues: bool = False) -> list[tuple[str, int]]:
        """Each word, with its leading space and its punctuation, and the index of its first token.

        Where the tokens continue other text, whatever belongs to that text's last word is left out.
        """
        words: list[tuple[str, int]] = []
        first = 0
        for stop in range(1, len(tokens) + 1):
            piece: str = self._tokenizer.decode(tokens[first:stop])
            if piece.endswith("\ufffd") and stop - first < _MAX_TOKENS_PER_CHARACTER:
                continue
            piece = _UNREADABLE.sub("", piece)
            if piece:
                punctuation = all(c == " " or unicodedata.category(c).startswith("P") for c in piece)
                starts = piece.startswith(" ") or language in _WRITTEN_WITHOUT_SPACES
                if not words:
                    if not continues or (starts and (piece.startswith(" ") or not punctuation)):
                        words.append((piece, first))
                elif starts and not punctuation and not words[-1][0].endswith(" "):
                    words.append((piece, first))
                else:
                    words[-1] = (words[-1][0] + piece, words[-1][1])
            first = stop
        return words
