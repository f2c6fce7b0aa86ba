"""Metrics, logs and `status --watch`."""

import json
import logging
import re
import signal
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

import streamproc
from streamproc._cli.status import rates
from streamproc._gateway import logs
from tests.gateway.handlers import ECHO
from tests.servers import ROOT, eventually

FORGED = "gate\n2000-01-01 ERROR forged \x1b[31m\u2028"


def scrape(server):
    families = text_string_to_metric_families(server.get("/metrics")[1].decode())
    return {
        (sample.name.removeprefix("streamproc_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_what_happened(serve):
    server = serve(ECHO)
    assert scrape(server)["frames_total", "echo", "result"] == 0
    with streamproc.connect(server.url) as client, client.session("echo", "private-name") as session:
        assert list(session.map(range(5))) == list(range(5))
        before = scrape(server)
        server.kill_worker()
        with pytest.raises(streamproc.HandlerError):
            session.submit({"raise": "no"}).result()
        after = scrape(server)
    assert before["frames_total", "echo", "result"] == after["frames_total", "echo", "result"] == 5
    assert before["batch_size_sum", "echo", "step"] == before["batch_size_bucket", "echo", "1.0", "step"] == 5
    for name in ["queue_seconds", "model_seconds"]:
        assert before[f"{name}_count", "echo", "step"] == 5
        assert 0 < before[f"{name}_sum", "echo", "step"] < before["result_seconds_total", "echo"]
    assert after["frames_total", "echo", "handler_error"] == 1
    assert after["streams", "echo"] == after["workers", "echo", "ready"] == 1
    assert (before["worker_restarts_total", "echo"], after["worker_restarts_total", "echo"]) == (0, 1)
    assert before["replayed_frames_total", "echo"] == 0 and after["replayed_frames_total", "echo"] >= 5
    assert "private-name" not in str(after)
    assert scrape(server)["streams", "echo"] == 0
    manual = (ROOT / "docs/operations.md").read_text()
    for name in re.findall(r"# TYPE (streamproc_\w+)", server.get("/metrics")[1].decode()):
        assert f"`{name}`" in manual


def fail_a_frame(server, key=None):
    with streamproc.connect(server.url, api_key=key) as client, client.session("echo", FORGED) as session:
        (outcome,) = session.outcomes([{"raise": FORGED}])
    assert isinstance(outcome.error, streamproc.HandlerError)


def test_a_clients_text_cannot_pass_for_a_log_record(keyless):
    fail_a_frame(keyless)
    eventually(lambda: keyless.log.count("forged") >= 2)
    assert f"ERROR stream {FORGED!r} on worker echo-0 failed" in keyless.log
    assert "\x1b" not in keyless.log
    assert not [line for line in keyless.log.splitlines() if line.startswith("2000")]


def test_json_logs_name_stream_and_worker(keyed):
    def about_it():
        return [each for each in map(json.loads, keyed.log.splitlines()) if each.get("stream") == FORGED]

    fail_a_frame(keyed, "secret-admin")
    eventually(lambda: len(about_it()) == 3)
    assert [(each["level"], each["worker"]) for each in about_it()] == [
        (level, "echo-0") for level in ("debug", "error", "debug")
    ]
    assert "ValueError" in about_it()[1]["message"]


def test_refusals_cannot_flood_the_log(caplog, monkeypatch):
    refusals = logs._Refusals()
    with caplog.at_level(logging.INFO, "streamproc"), monkeypatch.context() as patch:
        for now in [0.0] * 500 + [61.0]:
            patch.setattr(logs.time, "monotonic", lambda now=now: now)
            refusals.log("refused")
    assert caplog.messages.count("refused") == 61


def test_watch_shows_rates_and_outlasts_a_restart(serve):
    server = serve(ECHO)
    command = [sys.executable, "-m", "streamproc", "status", "--watch", "0.05", "--server", server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:

        def shows(pattern):
            return any(re.match(pattern, line) for line in watch.stdout)

        try:
            assert shows(r"echo-0 +ready")
            server.kill()
            assert shows("cannot reach the server")
            server.start()
            with streamproc.connect(server.url) as client:
                client.call("echo", 1)
            assert shows(r"echo +\d .* ms$")
        finally:
            watch.send_signal(signal.SIGTERM)


def test_rates_are_of_the_last_interval():
    def status(pid, seconds, **outcomes):
        return {
            "pid": pid,
            "handlers": {"a": {"streams": 3, "outcomes": outcomes, "result_seconds": seconds}},
        }

    now = status(1, 5.4, result=120, dropped=4, deadline=1, bad_frame=1)
    for pid, row in [(1, "a 3 10.0 2.0 1.0 20.0 ms"), (2, "a 3 60.0 2.0 1.0 45.0 ms")]:
        assert rates(status(pid, 5, result=100), now, 2).splitlines()[1].split() == row.split()
