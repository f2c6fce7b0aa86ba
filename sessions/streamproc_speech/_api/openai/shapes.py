"""What OpenAI's file and Realtime protocols have in common."""

import math
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from aiohttp import web

from streamproc.protocols import Refused
from streamproc_speech._api import result_types
from streamproc_speech._api.result_types import ResultSegment

Message = dict[str, Any]

_CODES = {
    HTTPStatus.UNAUTHORIZED: "invalid_api_key",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_exceeded",
}
# Confidence is rounded, and may have become 0.
_LEAST_CONFIDENCE = 0.0005


class BadParam(Refused):
    """A refusal that one parameter is to blame for."""

    def __init__(self, param: str | None, message: str, code: str = "invalid_value") -> None:
        super().__init__(HTTPStatus.BAD_REQUEST, message)
        self.param, self.code = param, code


def error(refused: Refused) -> Message:
    param, code = (refused.param, refused.code) if isinstance(refused, BadParam) else (None, None)
    kind = "server_error" if refused.status >= 500 else "invalid_request_error"
    return {"message": str(refused), "type": kind, "param": param, "code": _CODES.get(refused.status, code)}


def refusal(refused: Refused) -> web.Response:
    return web.json_response({"error": error(refused)}, status=refused.status)


def hints(languages: Sequence[str], prompt: str, keywords: Sequence[str]) -> dict[str, Any]:
    """The handler's options for a client's hints. With several languages, the language is detected."""
    # The keywords go last, since a long prompt loses its start.
    prompt = " ".join(filter(None, [prompt.strip(), ", ".join(keywords)]))
    return {"language": languages[0] if len(languages) == 1 else "auto", "prompt": prompt}


def findings(segments: Sequence[ResultSegment], with_logprobs: bool) -> Message:
    """The fields that accompany a finished text."""
    found: Message = {"languages": [{"code": code} for code in result_types.languages(segments)]}
    return found | ({"logprobs": logprobs(segments)} if with_logprobs else {})


def logprobs(segments: Sequence[ResultSegment]) -> list[Message]:
    """One for each word, since results hold no tokens."""
    words = [word for segment in segments for word in segment.words]
    tokens = map(result_types.following, [None, *words], words)
    return [
        {
            "token": token,
            "bytes": list(token.encode()),
            "logprob": round(math.log(max(word.confidence, _LEAST_CONFIDENCE)), 4),
        }
        for token, word in zip(tokens, words, strict=True)
    ]


def usage(seconds: float) -> Message:
    return {"type": "duration", "seconds": round(seconds, 3)}
