"""An export from a real server, and its replay."""

import contextlib
import json
import re
import stat
import urllib.request
from pathlib import Path

import msgspec
import pytest

import streamproc
from streamproc import _cli
from streamproc._engine import exports
from streamproc.testing import CheckFailed, _export_file, replay
from streamproc.testing._export_file import summary
from tests.debugging.conftest import ADMIN
from tests.debugging.handlers import TARGET, Drifting, Mean, Mended
from tests.servers import cli, eventually

#: The sum is zero at frame 6, which comes after a snapshot. It is rolled back, and frame 7 is refused.
FRAMES = [1, 2, 3, 4, 5, -10, -5, "text", 3, 2]


@pytest.fixture
def export(server, tmp_path, capsys):
    def export(id, *flags, key="admin"):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.export"
        status = _cli.main(
            ["export", "mean", id, str(file), "--server", server.url, "--api-key", key, *flags]
        )
        return capsys.readouterr().err if status else file

    return export


@pytest.fixture
def failed(client, export, request):
    """The export of a stream that has had `FRAMES`, and was then closed."""
    with client.session("mean", request.node.name) as session:
        for frame in FRAMES:
            with contextlib.suppress(streamproc.Error):
                session.submit(frame).result()
    return export(request.node.name)


def run(capsys, file, name, *flags):
    status = _cli.main(["replay", str(file), TARGET.format(name), "--device=cpu", *flags])
    return status, capsys.readouterr().out


def listed(server, query):
    return {
        each["id"]: each
        for each in json.loads(server.get(f"/v1/streams?{query}", headers=ADMIN)[1])["streams"]
    }


def test_a_failure_is_reproduced_with_its_own_traceback(failed, capsys):
    status, said = run(capsys, failed, "Mean")
    assert status == 1
    assert "frame 6 fails, as on the server: ZeroDivisionError" in said
    assert "self.scale / total" in said and "_worker" not in said
    assert "frame 7 is refused, as on the server: not a number" in said
    assert "differ" not in said


def test_a_mended_frame_is_shown_and_the_later_ones_are_still_compared(failed, capsys):
    status, said = run(capsys, failed, "Mended")
    assert status == 0
    assert "frame 6 differs: it now works, and gives {'mean': None" in said
    assert "gave the server's result" in said and "differed" not in said


def test_the_first_result_that_differs_is_shown(failed, capsys):
    status, said = run(capsys, failed, "Drifting")
    assert status == 1
    assert "frame 4 differs: its result['mean'] is 0.125, not 0.1333" in said
    assert "frame 5 differs" not in said
    assert (
        "frame 0 differs: its result['mean'] is 3.0, not 2.0"
        in run(capsys, failed, "Mean", "--set=scale=3")[1]
    )
    assert "frame 0 differs" not in run(capsys, failed, "Mean", "--set=scale=3", "--start=6")[1]


def test_the_file_is_a_regression_test(failed):
    with pytest.raises(CheckFailed, match="frame 6 failed: ZeroDivisionError") as raised:
        replay(failed, Mean)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert replay(failed, Mended)[6]["mean"] is None
    with pytest.raises(CheckFailed, match="frame 4's result"):
        replay(failed, Drifting)
    assert replay(failed, Drifting, compare=False, reopen=True)[4]["mean"] == 2 / 16


def test_the_debugger_opens_in_the_handlers_code(failed):
    post_mortem = cli(
        "replay",
        failed,
        TARGET.format("Mean"),
        "--pdb",
        input="up\np 'sums', sums\nup\nup\nup\np stream.state\nc\n",
    )
    assert "('sums', [0])" in post_mortem.stdout and "{'sum': 0}" in post_mortem.stdout, post_mortem
    stepped = cli("replay", failed, TARGET.format("Mean"), "--break-at=5", input="p frame, stream.state\nq\n")
    assert "(-10, {'sum': 15})" in stepped.stdout and "Traceback" not in stepped.stderr, stepped


def test_only_an_admin_exports_and_secrets_stay_on_the_server(server, client, export, failed, capsys):
    assert stat.S_IMODE(failed.stat().st_mode) == 0o600
    assert b"hunter2" not in failed.read_bytes()
    assert "give them with --set: api_key" in run(capsys, failed, "Mended")[1]
    with client.session("mean", "a/b é") as session, streamproc.connect(server.url, api_key="two") as other:
        session.submit(1).result()
        assert session._core.opened.token.encode() not in export("a/b é").read_bytes()
        assert "needs an admin key" in export("a/b é", key="one")
        with other.session("mean", "a/b é"):
            spaces = export("a/b é").partition("name one of: ")[2].split(", ")
            results = [replay(export("a/b é", "--space", space.strip()), Mean) for space in spaces]
        assert sorted(map(len, results)) == [0, 1]
    assert "has no stream 'a/b é'" in eventually(lambda: isinstance(said := export("a/b é"), str) and said)
    assert _cli.main(["export", "mean", "x", str(failed), "--server", server.url]) == 1


def test_a_sleeping_stream_is_exported_and_left_asleep(server, client, export):
    with client.session("mean", "sleeper", options={"start": 3}) as session:
        results = list(session.map([1, 1]))
        session.detach()
    assert list(replay(export("sleeper"), Mean).values()) == results
    server.stop()
    server.start()
    (segment,) = _export_file.read(file := export("sleeper")).segments
    assert (segment.position, segment.frames, replay(file, Mean)) == (2, [], {})
    assert listed(server, "q=sleeper")["sleeper"]["state"] == "asleep"


def test_frames_in_requests_are_kept_though_each_has_a_snapshot(server, export):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for seq, frame in enumerate([1] * 99 + [-99]):
        url = f"{server.http}/v1/frames/mean/posted?_start={int(not seq)}"
        headers = {"Authorization": "Bearer one", "Content-Type": "application/json"}
        with contextlib.suppress(urllib.error.HTTPError):
            opener.open(urllib.request.Request(url, str(frame).encode(), headers)).close()
    assert sorted(replay(export("posted"), Mended)) == list(range(36, 100))


def test_frames_that_kill_workers_are_exported_after_they_have_ended_the_session(server, client, export):
    with (
        pytest.raises(streamproc.WorkerCrashed, match="max-fatal"),
        client.session("mean", "killer") as session,
    ):
        session.submit(1).result()
        with pytest.raises(streamproc.WorkerCrashed):
            session.submit("die").result()
        session.submit("die").result()
    assert f"(uid {session.uid}, seq 1): it killed a worker" in server.log
    faults = [frame.fault for each in _export_file.read(export("killer")).segments for frame in each.frames]
    assert [fault and fault.code for fault in faults] == [None, "worker_crashed", "worker_crashed"]
    ran = cli("replay", export("killer"), TARGET.format("Mean"))
    assert ran.returncode == 7 and "frame 1 may end or hang this process" in ran.stdout
    assert listed(server, "errors=1")["killer"]["state"] == "failed"
    assert "killer" not in [each["id"] for each in client.streams()]
    assert "killer" in [each["id"] for each in client.streams(errors=True)]


@pytest.mark.parametrize(
    ("options", "frame", "failure"),
    [
        ({"start": -1}, 1, "open failed: ValueError"),
        ({}, 13, "close failed: RuntimeError"),
        ({}, "lock", "frame 0 failed: the stream's state cannot be saved"),
    ],
)
def test_a_failure_outside_a_frame_is_reproduced(client, export, options, frame, failure):
    with pytest.raises(streamproc.Error), client.session("mean", failure, options=options) as session:
        session.submit(frame).result()
    with pytest.raises(CheckFailed, match=failure):
        replay(export(failure), Mean)


def test_a_large_state_is_exported_from_the_store_and_after_a_failure(client, export):
    with client.session("mean", "large") as session:
        list(session.map(["large", 1]))
        assert len(replay(export("large"), Mean)) == 2
        with pytest.raises(streamproc.HandlerError):
            session.submit(-1).result()
    assert 2**23 < (file := export("large")).stat().st_size < 2**23 + 2**20
    assert replay(file, Mended)[2]["mean"] is None


@pytest.mark.parametrize("frames", [["text", "rewrite", "rewrite"], [13]])
def test_a_large_states_snapshot_is_kept_for_a_failure_though_the_store_lets_it_go(client, export, frames):
    with contextlib.suppress(streamproc.HandlerError), client.session("mean", str(frames)) as session:
        session.submit("large").result()
        list(session.outcomes(frames))

    def has_the_failure():
        file = export(str(frames))
        return not isinstance(file, str) and re.search("1 failed|ended by", summary(_export_file.read(file)))

    eventually(has_the_failure)


def test_a_bug_in_a_snapshot_is_reproduced_and_a_stopped_frame_ends(client, export):
    with client.session("mean", "cached") as session:
        next((talking := session.submit("talk")).partials())
        talking.stop()
        assert list(session.map(["cache", "read the cache"])) == [None, True]
        session.detach()
    with pytest.raises(streamproc.HandlerError), client.session("mean", "cached", adopt=True) as session:
        session.submit("read the cache").result()
    with pytest.raises(CheckFailed, match=r"frame 3 failed: KeyError.*api_key"):
        replay(export("cached"), Mean)


@pytest.mark.parametrize(
    ("settings", "secret"),
    [
        (
            {
                "accessToken": "x",
                "api_keys": "x",
                "db_pwd": "x",
                "pin_secret": "1234567",
                "authorization": "x",
            },
            True,
        ),
        (
            {"url": "postgresql://me:word@host/db", "headers": '{"X-Api-Key": "x"}', "db": {"password": "x"}},
            True,
        ),
        (
            {"eos_token": "</s>", "max_tokens": "64", "keypoints": "nose", "model": "openai/whisper-tiny"},
            False,
        ),
    ],
)
def test_which_settings_look_secret(settings, secret):
    assert {name: exports._looks_secret(name, value) for name, value in settings.items()} == dict.fromkeys(
        settings, secret
    )


def test_the_list_the_log_and_a_viewer_say_which_frame_failed(server, client):
    with client.session("mean", "watched") as session, client.session("mean", "healthy") as healthy:
        healthy.submit(1).result()
        with client.watch("mean", "watched", frames=True) as watch:
            session.submit(2).result()
            with pytest.raises(streamproc.HandlerError):
                session.submit(-2).result()
            assert [(each.frame, bool(each.error)) for each in (next(watch), next(watch))] == [
                (2, False),
                (-2, True),
            ]
        eventually(lambda: f"failed (uid {session.uid}, seq 1):" in server.log)
        streams = listed(server, "errors=1")
        assert "healthy" not in streams
        assert (streams["watched"]["failing"], streams["watched"]["last_error_seq"]) == (True, 1)
        session.submit(1).result()
        assert not listed(server, "errors=1")["watched"]["failing"]
        session.detach()
    asleep = eventually(
        lambda: (each := listed(server, "q=watched")["watched"])["state"] == "asleep" and each
    )
    assert asleep["errors"] == 1


def test_a_cancel_is_no_failure_and_an_error_is_listed_after_its_stream_has_closed(server, client):
    with client.session("mean", "chatty") as session:
        next((talking := session.submit("talk")).partials())
        talking.cancel()
        with pytest.raises(streamproc.Cancelled):
            talking.result()
        assert "chatty" not in listed(server, "errors=1")
        list(session.outcomes(["text", 1]))
    assert "chatty" not in listed(server, "")
    assert not listed(server, "errors=1")["chatty"]["failing"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "not a file of"),
        (lambda data: b"[1]\n", "not a file of"),
        (lambda data: data[:-20], "damaged or cut short"),
        (
            lambda data: msgspec.msgpack.encode(msgspec.msgpack.decode(data) | {"version": 2}),
            "a newer streamproc",
        ),
    ],
)
def test_a_bad_file_is_named(tmp_path, change, cause):
    (file := tmp_path / "bad").write_bytes(change(Path(__file__).with_name("version-1.export").read_bytes()))
    with pytest.raises(streamproc.SetupError, match=cause):
        replay(file, Mean)


def test_an_export_of_format_1_still_replays():
    assert replay(Path(__file__).with_name("version-1.export"), Mended)[6]["mean"] is None
