"""The child of `decoding.py`.

It reads a file on standard input, and writes a line of JSON, then samples. Its last line on standard error is
the reason why it failed, or else its warnings as JSON.
"""

import importlib
import json
import os
import pkgutil
import resource
import sys

import av

from streamproc import SetupError
from streamproc.media.sound import AudioSource

_MEMORY_BYTES = 2**30


def main() -> int:
    _confine()
    sys.stdin.buffer.seek(0)
    try:
        with AudioSource(sys.stdin.buffer, **json.loads(sys.argv[1])) as source:
            print(json.dumps({"channels": source.channels, "seconds": source.seconds}), flush=True)
            sys.stdout.buffer.writelines(source.chunks(1.0))
    except SetupError as error:
        print(str(error).replace("the file: the file", "the file"), file=sys.stderr)
        return os.EX_DATAERR
    print(json.dumps(source.warnings), file=sys.stderr)
    return 0


def _confine() -> None:
    """Forbids new files and sockets, and bounds memory, in case FFmpeg's allow-lists fail."""
    # Whatever would be imported on first use has to be imported while files can still be opened.
    parts = [each.name for each in pkgutil.walk_packages(av.__path__, "av.") if each.name.count(".") > 1]
    for name in ("langcodes", "streamproc.media._audio.track", "streamproc.media._audio.resampler", *parts):
        importlib.import_module(name)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))


if __name__ == "__main__":
    sys.exit(main())
