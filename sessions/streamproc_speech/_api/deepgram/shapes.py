"""The parts of Deepgram's JSON that files and live audio have in common."""

import json
import re
import statistics
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from streamproc.protocols import Refused
from streamproc_speech._api import result_types
from streamproc_speech._api.result_types import ResultSegment

Message = dict[str, Any]

_MODEL = {"name": "speech", "version": "", "arch": "streamproc"}
_MODEL_UUID = "00000000-0000-0000-0000-000000000000"


class RequestInfo:
    """What identifies a request in its answers."""

    def __init__(self) -> None:
        self.id = str(uuid.uuid4())
        self.headers = {"dg-request-id": self.id}
        self._created = datetime.now(UTC).isoformat(timespec="milliseconds")[:-6] + "Z"

    def brief(self) -> Message:
        return {"request_id": self.id, "model_info": _MODEL, "model_uuid": _MODEL_UUID}

    def metadata(self, seconds: float, channels: int, sha256: str) -> Message:
        return {
            "transaction_key": "deprecated",
            "request_id": self.id,
            "sha256": sha256,
            "created": self._created,
            "duration": round(seconds, 3),
            "channels": channels,
            "models": [_MODEL_UUID],
            "model_info": {_MODEL_UUID: _MODEL},
        }


def alternative(segments: Sequence[ResultSegment], with_languages: bool) -> Message:
    words = [
        {
            "word": re.sub(r"^\W+|\W+$", "", word.text).lower() or word.text,
            "punctuated_word": word.text,
            "start": word.start,
            "end": word.end,
            "confidence": word.confidence,
        }
        | ({"language": segment.language} if with_languages and segment.language else {})
        for segment in segments
        for word in segment.words
    ]
    scores = [part.confidence for segment in segments for part in segment.words or [segment]]
    confidence = round(statistics.fmean(scores), 3) if scores else 0.0
    found: Message = {"transcript": result_types.text(segments), "confidence": confidence, "words": words}
    if with_languages and (languages := result_types.languages(segments)):
        found["languages"] = languages
    return found


def warnings(messages: Sequence[str]) -> Message:
    listed = [{"parameter": "audio", "type": "not_heard", "message": message} for message in messages]
    return {"warnings": listed} if listed else {}


def refusal(refused: Refused) -> web.Response:
    message = str(refused)
    answer = web.json_response({"err_code": refused.status.phrase, "err_msg": message}, status=refused.status)
    answer.headers["dg-error"] = json.dumps(message)[1:-1]  # on one line, in ASCII
    return answer
