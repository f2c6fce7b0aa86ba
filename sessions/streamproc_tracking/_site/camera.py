"""One camera of a site: a runner on a thread of its own, whose stream outlives it."""

import functools
import math
import threading
from collections.abc import Callable

from streamproc import Error, Unavailable
from streamproc_tracking._runner import sources
from streamproc_tracking._runner.outputs import OutputPaths
from streamproc_tracking._runner.runner import RunContext, SourceRunner
from streamproc_tracking._site.config import CameraConfig


class SiteCamera(SourceRunner):
    def __init__(self, name: str, context: RunContext, config: CameraConfig, paths: OutputPaths) -> None:
        reading = sources.SourceOptions(
            config.options.get("fps"), config.track, config.mode, math.inf, config.start_time
        )
        super().__init__(
            name,
            context,
            config.options,
            paths,
            functools.partial(sources.video, str(config.source), reading),
        )
        self.config, self.done, self.failed = config, threading.Event(), False
        self._stream_name, self.leaves_session = name, True
        # With times in Unix seconds, an adopted session can tell how long it was without pictures.
        self._origin = 0.0

    def start(self, after: "SiteCamera | None", ended: Callable[[], None]) -> None:
        """Run once `after`, which had this stream before and has been told to stop, is done."""

        def work(turn: threading.Event | None) -> None:
            try:
                if turn:
                    turn.wait()
                self.failed = True
                self.run()
                self.failed = False
            except (Error, OSError) as error:
                self._say(str(error).removeprefix(f"{self.name}: "))
            finally:
                self.done.set()
                ended()

        threading.Thread(target=work, args=(after and after.done,), daemon=True).start()

    def _may_retry(self, error: Exception) -> bool:
        """Nobody attends a site, so a camera is tried again after any failure."""
        live = self._source.is_camera if self._source else sources.may_be_live(str(self.config.source))
        return live or isinstance(error, Unavailable)
