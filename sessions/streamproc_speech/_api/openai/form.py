"""The form of a request for a file's text: the file goes to disk, and the fields become options."""

import email.message
from dataclasses import dataclass
from typing import Any

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from streamproc_speech._api.openai.shapes import BadParam, hints
from streamproc_speech._api.uploads.spool import SpooledUpload

Fields = dict[str, list[str]]

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json")
_USED = {
    *("language", "languages", "prompt", "keywords", "response_format", "timestamp_granularities"),
    *("stream", "include", "split_channels", "chunking_strategy[threshold]"),
}
#: These are accepted and ignored: the server has one model, does not sample, and cuts at pauses by itself.
_WITHOUT_EFFECT = {"model", "temperature", "user", "chunking_strategy"}

_CHUNK_BYTES = 2**18
_MAX_FIELDS, _MAX_FIELD_BYTES = 1000, 2**16


@dataclass(frozen=True)
class UploadForm:
    options: dict[str, Any]
    format: str
    stream: bool
    word_times: bool
    logprobs: bool


async def read(request: web.Request, upload: SpooledUpload, task: str) -> UploadForm:
    if request.content_type != "multipart/form-data":
        raise BadParam(None, "the body must be multipart/form-data, with the audio in the field 'file'")
    try:
        fields = await _receive(request, upload)
    # The library checks some of the framing with assertions.
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError):
        raise BadParam(None, "the body is cut short, or is not valid multipart/form-data in UTF-8") from None
    return _parse(fields, task)


async def _receive(request: web.Request, upload: SpooledUpload) -> Fields:
    fields: Fields = {}
    has_file, count, size = False, 0, 0
    async for part in await request.multipart():
        if not isinstance(part, BodyPartReader):
            raise ValueError("a part has parts")
        if (name := _name(part)) == "file":
            if has_file:
                raise BadParam("file", "a request takes one file")
            has_file = True
            while not part.at_eof():
                await upload.write(await part.read_chunk(_CHUNK_BYTES))
            continue
        value, count = b"", count + 1
        if name not in _USED and name.partition("[")[0] not in _WITHOUT_EFFECT:
            raise BadParam(name[:40], f"{name[:40]!r} is not supported here", "unsupported_parameter")
        while not part.at_eof():
            value += await part.read_chunk()
            if count > _MAX_FIELDS or size + len(value) > _MAX_FIELD_BYTES:
                raise BadParam(
                    name, f"the form is over {_MAX_FIELDS} fields or {_MAX_FIELD_BYTES} bytes of text"
                )
        size += len(value)
        # Forms send a field that was left blank.
        if text := value.decode().strip():
            fields.setdefault(name, []).append(text)
    if not has_file:
        raise BadParam("file", "the form has no field 'file'", "missing_required_parameter")
    return fields


def _name(part: BodyPartReader) -> str:
    # Not `part.name`, which is lost if the file's own name has two semicolons.
    headers = email.message.Message()
    headers["Content-Disposition"] = part.headers.get("Content-Disposition", "")
    return str(headers.get_param("name", "", "Content-Disposition")).removesuffix("[]")


def _parse(fields: Fields, task: str) -> UploadForm:
    def chosen(name: str, *allowed: str) -> list[str]:
        values = [value.lower() for value in fields.get(name, [])]
        if wrong := [value for value in values if value not in allowed]:
            raise BadParam(name, f"{name} {wrong[0][:40]!r} is not supported; use: {', '.join(allowed)}")
        return values

    format = [_FORMATS[0], *chosen("response_format", *_FORMATS)][-1]
    stream, split = ("true" in chosen(name, "true", "false") for name in ("stream", "split_channels"))
    word_times = "word" in chosen("timestamp_granularities", "word", "segment")
    logprobs = bool(chosen("include", "logprobs"))
    if stream and format not in ("json", "text"):
        raise BadParam("stream", f"a stream has text alone; use the response_format json, not {format}")
    if word_times and format == "json":
        raise BadParam("timestamp_granularities", "word times need the response_format verbose_json")

    languages = fields.get("language") or fields.get("languages", [])
    options = hints(languages, " ".join(fields.get("prompt", [])), fields.get("keywords", []))
    # A transcription leaves the task to the checkpoint.
    options |= {"split_channels": split} | ({"task": task} if task == "translate" else {})
    options["words"] = word_times or logprobs or format in ("srt", "vtt")
    for threshold in fields.get(name := "chunking_strategy[threshold]", []):
        try:
            options["vad_threshold"] = float(threshold)
        except ValueError:
            raise BadParam(name, f"{name} must be a number, not {threshold[:40]!r}") from None
    return UploadForm(options, format, stream, word_times, logprobs)
