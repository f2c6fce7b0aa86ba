"""What an upload may cost, on either protocol's route."""

import asyncio
import contextlib
import errno
import functools
import http.client
import json
import os
from pathlib import Path

import numpy as np
import pytest
from openai import BadRequestError, PermissionDeniedError

from benchmarks.processes import tree
from streamproc.protocols import Refused
from streamproc_speech._api.uploads import recording, spool
from tests.gateway.clients import bearer, status
from tests.media.audio.test_tracks import film
from tests.servers import eventually
from tests.speech.api.clients import KEY, deepgram, encoded, openai, seconds
from tests.speech.api.handlers import STAND_IN

WORDS = seconds("Hello.", *[""] * 4, "Bye.")


def transcribe(server, file):
    return openai(server).audio.transcriptions.create(model="any", file=file).text


def test_an_m4a_with_its_index_at_the_end(server):
    file = encoded(WORDS, "ipod", "alac")
    assert file.index(b"moov") > file.index(b"mdat")
    assert transcribe(server, file) == "Hello. Bye."


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"", "the file is empty"),
        (encoded(WORDS)[:64000], "cut off after 2.0 s of 6.0 s"),
        (encoded(WORDS, "ipod", "alac")[:200], "cannot be read as audio"),
    ],
    ids=["empty", "wav", "m4a"],
)
def test_a_damaged_file_is_refused_with_its_cause(server, file, words):
    with pytest.raises(BadRequestError, match=words):
        transcribe(server, file)


def test_a_read_only_key_is_refused_and_not_invited_to_retry(server):
    with pytest.raises(PermissionDeniedError, match="read-only"):
        openai(server, "onlooker").audio.transcriptions.create(model="whisper-1", file=encoded(WORDS))


def test_a_playlist_opens_no_other_file(server, tmp_path):
    (tmp_path / "private.wav").write_bytes(encoded(WORDS))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{tmp_path}/private.wav\n#EXT-X-ENDLIST\n"
    with pytest.raises(BadRequestError, match="cannot be read as audio"):
        transcribe(server, ("list.m3u8", playlist.encode()))


def start(server, file, query="", headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", f"/v1/listen?{query}", file, bearer(KEY) | (headers or {}))
    return contextlib.closing(connection)


def test_the_limit_on_a_body_is_named(server):
    with start(server, None, headers={"Content-Length": str(2**24 + 1)}) as connection:
        answer = connection.getresponse()
        assert answer.status == 413 and "--max-body-bytes" in answer.headers["dg-error"]


def streams(server):
    return status(server, KEY)["handlers"]["speech"]["streams"]


def spooled(server):
    """How many files without a name the gateway has open."""
    count = 0
    for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(link)
            count += target.endswith("(deleted)") and "memfd:" not in target
    return count


linux = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")


@linux
def test_an_upload_stops_costing_when_its_client_leaves(server, tmp_path):
    eventually(lambda: not streams(server) and not spooled(server))
    before = set(tree(server.process.pid))
    # Longer than the handler's window, so that the decoder cannot finish.
    with start(server, encoded(seconds(*[""] * 400), "flac", "flac"), f"keyterm=gate+{tmp_path}/never"):
        eventually(lambda: streams(server))
        assert len(set(tree(server.process.pid)) - before) == 1 and spooled(server) == 1
    eventually(lambda: not streams(server) and not spooled(server))
    eventually(lambda: set(tree(server.process.pid)) <= before)


@linux
def test_large_files_take_turns_and_small_ones_and_other_keys_pass_them(server, tmp_path):
    large = seconds(*[""] * (recording.SMALL_BYTES // 32000 + 1))
    bare = "encoding=linear16&sample_rate=16000"
    with contextlib.ExitStack() as stack:
        waiting = [
            stack.enter_context(start(server, large, f"{bare}&keyterm=gate+{tmp_path}/open"))
            for _ in range(recording.AT_ONCE + 1)
        ]
        eventually(lambda: streams(server) >= recording.AT_ONCE and spooled(server) == len(waiting))
        with start(server, WORDS, bare) as small:
            assert b"Hello. Bye." in small.getresponse().read()
        assert streams(server) == recording.AT_ONCE
        with start(server, large, bare, bearer("neighbour")) as another_keys:
            assert another_keys.getresponse().status == 200
        (tmp_path / "open").touch()
        assert {each.getresponse().status for each in waiting} == {200}


def test_joined_files_are_heard_whole_by_both_apis(server):
    wav, mp3 = encoded(seconds("One.")) + encoded(seconds("Two.")), encoded(bytes(32000), "mp3", "libmp3lame")
    assert openai(server).audio.transcriptions.create(model="any", file=wav).text == "One. Two."
    answer = deepgram(server).listen.v1.media.transcribe_file(request=mp3 * 3 + bytes(600))
    assert (answer.metadata.duration, getattr(answer.metadata, "warnings", None)) == (3, None)


def test_both_apis_name_a_track_that_is_left_out(server, tmp_path):
    tracks = [{"sound": {0: np.zeros(16000, "<i2")}, "language": code} for code in ("eng", "ger")]
    file, warning = (
        film(tmp_path / "a.mkv", tracks).read_bytes(),
        "only audio track 0 (eng) is heard, and not track 1 (ger)",
    )
    create = functools.partial(
        openai(server).audio.transcriptions.with_raw_response.create, model="any", file=file
    )
    assert create().parse().warnings == [warning]
    assert json.loads(create(response_format="srt").headers["X-Streamproc-Warnings"]) == [warning]
    (notice,) = deepgram(server).listen.v1.media.transcribe_file(request=file).metadata.warnings
    assert notice["message"] == warning


def test_the_spool_is_bounded(monkeypatch):
    monkeypatch.setattr(spool, "MAX_BYTES", 10)
    monkeypatch.setattr(spool, "MAX_UPLOADS", 2)

    async def fill(uploads):
        async with uploads.hold(KEY) as first:
            await first.write(bytes(11))
            async with uploads.hold(KEY) as second:
                with pytest.raises(Refused, match="10 bytes of uploads"):
                    await second.write(b"1")
                with pytest.raises(Refused, match="2 uploads") as refused:
                    await uploads.hold(KEY).__aenter__()
                assert refused.value.status == 429
            await first.write(b"1")

    asyncio.run(fill(spool.UploadSpool()))


def test_one_key_cannot_fill_the_spool_for_another(monkeypatch):
    monkeypatch.setattr(spool, "MAX_BYTES", 10)
    monkeypatch.setattr(spool, "MAX_UPLOADS", 2)

    async def fill(uploads):
        async with contextlib.AsyncExitStack() as stack:
            for key in ("greedy", "greedy", "another", "a third"):
                last = await stack.enter_async_context(uploads.hold(key))
                await last.write(bytes(5))
            with pytest.raises(Refused, match="this key is at its limit of 2 uploads"):
                await uploads.hold("greedy").__aenter__()
            with pytest.raises(Refused, match="the server is at its limit of 4 uploads"):
                await uploads.hold("a fourth").__aenter__()
            with pytest.raises(Refused, match="the server is at its limit of 20 bytes"):
                await last.write(b"1")

    asyncio.run(fill(spool.UploadSpool()))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", functools.partial(open, "/dev/full", "wb"))

    async def write():
        async with spool.UploadSpool().hold(KEY) as upload:
            await upload.write(b"1")

    with pytest.raises(Refused, match=os.strerror(errno.ENOSPC)):
        asyncio.run(write())


@pytest.mark.slow
def test_an_upload_survives_its_workers_death(serve, tmp_path):
    server = serve(STAND_IN)
    with start(server, encoded(WORDS, "flac", "flac"), f"keyterm=gate+{tmp_path}/open") as connection:
        eventually(lambda: streams(server))
        server.kill_worker()
        (tmp_path / "open").touch()
        assert b'"Hello. Bye."' in connection.getresponse().read()
