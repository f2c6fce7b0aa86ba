"""How the exceptions of a handler's code are caught and worded."""

import asyncio
import re
import traceback

from streamproc._worker import stopwatch
from streamproc.errors import Error

#: What a handler may raise without ending its worker.
HANDLER_FAULTS = (Exception, SystemExit, asyncio.CancelledError)

FOREIGN_AWAIT = (
    "a handler may await only its @batched methods and stream.run_in_thread(...): "
    "there is no asyncio loop in a worker"
)
_OUT_OF_MEMORY = re.compile("OutOfMemory|out of memory|ALLOC_FAILED|(to|can't) allocate memory")
_MAX_MESSAGE = 4000
_MAX_TRACE = 16_000
#: Left out, so that a traceback reads the same whether or not its frame was timed.
_STOPWATCH = f'  File "{stopwatch.__file__}"'
#: Libraries repeat their connection strings in errors. The first group of each pattern is what stays.
_SCHEME = r"(?::\\*/\\*/)"
_SECRETS = (
    # People leave passwords unescaped, so all up to the last @ may be one. A space after a port ends a URL.
    re.compile(rf"({_SCHEME}[^\s:/]{{0,256}}:)(?:\S{{1,1024}}|(?!\d+\b)[^\n@:]{{1,128}})(?=@)"),
    re.compile(rf"({_SCHEME})[^\s:/@]{{20,1024}}(?=@)"),
    re.compile(r"(%3A%2F%2F(?:(?!%3A|%2F)\S){0,256}%3A)\S{1,1024}(?=%40)", re.I),
    # urllib takes a login for the host and its port.
    re.compile(r"(nonnumeric port: ['\"])[^\n]{1,1024}(?=@)"),
    re.compile(r"([?&;/][\w-]{0,32}(?:pass\w*|pwd|secret|token|key|sig\w*)=)[^\s&;'\"]+", re.I),
    re.compile(r"((?:password|passwd|pwd)=)(?:'[^']*'|[^\s&;'\"]+)", re.I),
)


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except HANDLER_FAULTS:  # `__str__` is the handler's code too
        text = ""
    # Masked before it is shortened, so that no cut can hide that a password is one.
    text = mask_secrets(text[: 4 * _MAX_MESSAGE])[:_MAX_MESSAGE]
    if not isinstance(error, Error):
        if isinstance(error, RuntimeError) and "event loop" in text:
            text = f"{text}; {FOREIGN_AWAIT}"
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return _sendable(text)


def is_out_of_memory(error: BaseException) -> bool:
    """As Python, torch, CUDA's libraries and ONNX Runtime say it."""
    from_runtime = isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime")
    return isinstance(error, MemoryError) or (from_runtime and bool(_OUT_OF_MEMORY.search(describe(error))))


def locate(error: BaseException) -> str:
    """Like `describe`, plus the file and line, unless the error's own message says enough."""
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, Error | ImportError | SyntaxError) or not frames:
        return describe(error)
    return _sendable(f"{describe(error)} ({frames[-1].filename}, line {frames[-1].lineno})")


def trace(error: BaseException) -> str:
    """The traceback, with the middle cut out of a long message or a long chain of causes."""
    parts = [
        _shortened(mask_secrets(_shortened(part, 8 * _MAX_MESSAGE)), _MAX_MESSAGE)
        for part in traceback.format_exception(error)
        if not part.startswith(_STOPWATCH)
    ]
    return _sendable(_shortened("".join(parts), _MAX_TRACE))


def mask_secrets(text: str) -> str:
    for pattern in _SECRETS:
        text = pattern.sub(r"\1***", text)
    return text


def _shortened(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return f"{text[: length // 2]} [{len(text) - length} characters left out] {text[-length // 2 :]}"


def _sendable(text: str) -> str:
    # A lone surrogate, as from a file name, cannot be encoded.
    return text.encode(errors="backslashreplace").decode()
