"""What one stream remembers."""

import time
from dataclasses import dataclass, field

import numpy as np

from streamproc_speech._audio.crosstalk import CrosstalkGate
from streamproc_speech._audio.intake import AudioIntake
from streamproc_speech._audio.pcm import RATE, Samples
from streamproc_speech._audio.vad import BLOCK, CONTEXT, MEMORY_SHAPE, VadInput, VadOutput
from streamproc_speech._segmenting.segments import Transcript
from streamproc_speech._segmenting.windows import BLOCK_S, SpeechWindow, WindowCutter
from streamproc_speech._stream.options import SpeechOptions
from streamproc_speech._whisper.search import BeamSearch, LeftContext

# Left context is the last window, and as many before it as fit in this. A new window must fit beside it.
_CONTEXT_S = 8.0
# Audio is a recording, whatever its options say, once it has come this much faster than speech and is this
# far ahead even of that. A talker's first frames may hold what was buffered while connecting.
_FASTER, _AHEAD_S = 1.5, 3.0


@dataclass(slots=True)
class AudioChannel:
    """Audio that is transcribed by itself: the mix, or one channel of a split stream."""

    cutter: WindowCutter
    #: The language being spoken. None until it has been given or has shown clearly.
    language: str | None
    #: The voice detector's context, then the samples that it has not heard.
    unheard: bytes = bytes(2 * CONTEXT)
    #: The voice detector's state, as float32.
    memory: bytes = np.zeros(MEMORY_SHAPE, np.float32).tobytes()
    #: Finished windows that have not been decoded.
    windows: list[SpeechWindow] = field(default_factory=list)
    #: The last windows that became final, with their text.
    recent: list[LeftContext] = field(default_factory=list)
    interim: Transcript | None = None
    #: The number of blocks that the stream had when `interim` was made.
    interim_at: int = 0

    @property
    def tail(self) -> bytes:
        return self.unheard[2 * CONTEXT :]

    @property
    def unheard_blocks(self) -> int:
        return (len(self.unheard) // 2 - CONTEXT) // BLOCK

    @property
    def interim_text(self) -> str:
        return " ".join(self.interim.text.split()) if self.interim else ""

    @property
    def since_interim(self) -> int:
        """The blocks of the unfinished window that no interim has heard."""
        return self.cutter.end - max(self.interim_at, self.cutter.start)

    @property
    def new_speech(self) -> bool:
        return self.cutter.voiced.rfind(1) >= len(self.cutter.voiced) - self.since_interim

    @property
    def context(self) -> LeftContext:
        audio = b"".join(past.audio for past in self.recent)
        return LeftContext(audio, "".join(past.text for past in self.recent))

    @property
    def seconds(self) -> float:
        return self.cutter.end * BLOCK_S + (len(self.unheard) / 2 - CONTEXT) / RATE

    def may_wait_s(self, interim_interval_s: float) -> float:
        """How much unheard audio can gather before it could change a result."""
        cutter = self.cutter
        if cutter.spoken_until is None and not self.new_speech:
            return cutter.uneventful_s()
        return min(cutter.uneventful_s(), interim_interval_s - self.since_interim * BLOCK_S)

    def listen(self, blocks: int) -> VadInput:
        """The next blocks, for the voice detector. Its answer must be given to `cut`."""
        audio = np.frombuffer(self.unheard, "<i2", CONTEXT + blocks * BLOCK)
        return VadInput(audio, np.frombuffer(self.memory, np.float32).reshape(MEMORY_SHAPE))

    def cut(self, heard: VadOutput) -> None:
        size = 2 * BLOCK * len(heard.probabilities)
        self.windows += self.cutter.push(self.tail[:size], heard.probabilities.max(axis=1))
        self.unheard, self.memory = self.unheard[size:], heard.memory.tobytes()

    def next_windows(self, count: int) -> list[SpeechWindow]:
        windows, self.windows = self.windows[:count], self.windows[count:]
        return windows

    def follow_language(self, search: BeamSearch) -> None:
        """Takes on the language of a final window, if that showed it clearly."""
        if search.transcript.words and self.language != search.language:
            self.recent = []
            if search.probe.whole.likely and search.probe.whole.language == search.language:
                self.language = search.language

    def remember(self, search: BeamSearch, text: str) -> None:
        """Keeps a final window as left context for the next."""
        if not text:
            return
        if self.language != search.language or search.loops:
            # Text from a loop, or in the wrong language, would lead the next windows into the same error.
            self.recent = []
            return
        self.recent.append(LeftContext(search.request.window.audio, text))
        while len(self.recent) > 1 and len(self.context.audio) > 2 * RATE * _CONTEXT_S:
            del self.recent[0]

    def trim_interim(self) -> None:
        """Drop the words whose middle lies in audio that is now final."""
        cut_s = self.cutter.start * BLOCK_S
        if self.interim and (not self.interim.words or self.interim.words[0].start <= cut_s):
            words = [word for word in self.interim.words if word.start + word.end > 2 * cut_s]
            self.interim = self.interim._replace(words=words) if words else None


@dataclass(slots=True)
class SpeechState:
    options: SpeechOptions
    intake: AudioIntake
    #: Empty until the first samples, which show how many channels a container has.
    channels: list[AudioChannel] = field(default_factory=list)
    #: The number of frames that were accepted.
    frames: int = 0
    crosstalk: CrosstalkGate = field(default_factory=CrosstalkGate)
    #: Whether its audio comes faster than anybody speaks.
    is_recording: bool = False
    #: When its first sample would have been spoken, by this worker's clock. It is not saved.
    began: float = field(default_factory=time.monotonic, compare=False)

    @property
    def seconds(self) -> float:
        return self.channels[0].seconds if self.channels else 0.0

    def note_pace(self, waiting_s: float) -> None:
        """`waiting_s` is about how much audio has arrived beyond what was heard."""
        ahead = self.seconds + waiting_s > _FASTER * (time.monotonic() - self.began) + _AHEAD_S
        # A recording that is held back falls behind the clock, but it still has audio waiting.
        self.is_recording = ahead or (self.is_recording and waiting_s > 0)

    def listen(self, least_s: float) -> list[VadInput]:
        """Each channel's whole blocks that are unheard, if they last `least_s`, with crosstalk muted."""
        blocks = self.channels[0].unheard_blocks if self.channels else 0
        # Half a block covers the rounding of seconds.
        if not blocks or (blocks + 0.5) * BLOCK_S < least_s:
            return []
        if len(self.channels) > 1:
            fresh = np.stack(
                [np.frombuffer(channel.tail, "<i2", blocks * BLOCK) for channel in self.channels]
            )
            for channel, gated in zip(self.channels, self.crosstalk.apply(fresh), strict=True):
                channel.unheard = (
                    channel.unheard[: 2 * CONTEXT] + gated.tobytes() + channel.tail[gated.nbytes :]
                )
        return [channel.listen(blocks) for channel in self.channels]

    def add(self, tracks: list[Samples]) -> None:
        """Gives each channel its samples. The first recording of a stream fixes the number of channels."""
        options = self.options
        if not self.channels:
            cutters = [WindowCutter(options.latency, options.pause_s, options.vad_threshold) for _ in tracks]
            self.channels = [AudioChannel(cutter, options.language) for cutter in cutters]
        for number, channel in enumerate(self.channels if tracks else []):
            channel.unheard += tracks[number].tobytes() if number < len(tracks) else bytes(tracks[0].nbytes)
