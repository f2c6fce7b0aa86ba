"""From what a live client showed, and when, to the delay of each word."""

import difflib
import re
from dataclasses import dataclass, field
from pathlib import Path

from streamproc.media import audio

BYTES_PER_SECOND = 32000


@dataclass
class Speaker:
    """A recording, and what came back while it was played."""

    pcm: bytes
    words: list[str]
    #: When each word has been said, in seconds from the first sample.
    ends: list[float]
    #: The time, all the final text so far, and the interim text, at each change.
    shown: list[tuple[float, str, str]] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path, seconds: float | None) -> "Speaker":
        rows = [line.split("\t") for line in path.with_suffix(".words.tsv").read_text().splitlines()]
        pcm = b"".join(audio(path))
        kept = [row for row in rows if seconds is None or float(row[1]) <= seconds]
        if len(kept) < len(rows):
            between_s = (float(kept[-1][1]) + float(rows[len(kept)][0])) / 2
            pcm = pcm[: 2 * round(between_s * BYTES_PER_SECOND / 2)]
        return cls(pcm, [row[2].lower() for row in kept], [float(row[1]) for row in kept])

    def show(self, time_s: float, final: str, interim: str) -> None:
        if not self.shown or self.shown[-1][1:] != (final, interim):
            self.shown.append((time_s, final, interim))

    @property
    def transcript(self) -> str:
        return " ".join(self.shown[-1][1:]) if self.shown else ""

    def delays(self, final: bool) -> list[tuple[float, float]]:
        """For each word that came out right: when it was said, and how much later it appeared."""
        appeared: dict[int, float] = {}
        for time_s, final_text, interim in self.shown:
            text = re.findall(r"[a-z0-9']+", (final_text if final else f"{final_text} {interim}").lower())
            # A word that is not yet said cannot be matched, however common it is.
            said = self.words[: sum(end <= time_s for end in self.ends)]
            for first, _, count in difflib.SequenceMatcher(None, said, text, False).get_matching_blocks():
                for index in range(first, first + count):
                    appeared.setdefault(index, time_s)
        return [(self.ends[index], time_s - self.ends[index]) for index, time_s in appeared.items()]
