"""What `track` and a site talk to, all on loopback, and `track --config` itself."""

import contextlib
import csv
import http.server
import json
import queue
import shutil
import socket
import subprocess
import sys
import threading

import pytest
from paho.mqtt import client as mqtt

from tests.servers import PATIENCE, eventually

MOSQUITTO = shutil.which("mosquitto") or shutil.which("/usr/sbin/mosquitto")
needs_mosquitto = pytest.mark.skipif(not MOSQUITTO, reason="mosquitto is not installed")
#: The red square of tests/tracking/scenes.py crosses this.
LINE = "lines.door = [[60, 0], [60, 60]]"


class Camera(http.server.ThreadingHTTPServer):
    """Streams a clip of H.264 on loopback to whoever connects, and answers 503 while it is down."""

    def __init__(self, clip):
        super().__init__(("127.0.0.1", 0), _Streaming)
        self.clip, self.url = clip, f"http://127.0.0.1:{self.server_port}/gate"
        self.up, self.refused, self.closed = threading.Event(), threading.Semaphore(0), threading.Event()


class _Streaming(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        camera = self.server
        self.send_response(200 if (up := camera.up.is_set()) else 503)
        # As many cameras do. Without this, a clip that comes so fast would be taken for a download.
        self.send_header("Content-Length", 2**31 - 1 if up else 0)
        self.end_headers()
        if not up:
            return camera.refused.release()
        step = len(camera.clip) // 40
        for start in range(0, len(camera.clip), step):
            if camera.closed.wait(0.005):
                return
            self.wfile.write(camera.clip[start : start + step])

    def log_message(self, *_):
        pass


class Broker:
    """A real mosquitto that wants a password, and a subscriber that misses nothing while either is away."""

    def __init__(self, folder, *settings):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"mqtt://site:hunter%2F2@127.0.0.1:{self.port}"
        self._config, self.messages = folder / "mosquitto.conf", []
        subprocess.run(["mosquitto_passwd", "-c", "-b", folder / "passwords", "site", "hunter/2"], check=True)
        lines = f"listener {self.port} 127.0.0.1", f"password_file {folder}/passwords", "user root"
        self._config.write_text(
            "\n".join([*lines, *settings, "persistence true", f"persistence_location {folder}/", ""])
        )
        self.start()
        subscribed = threading.Event()
        self._client = client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "tests", clean_session=False)
        client.username_pw_set("site", "hunter/2")
        client.on_message = lambda _, __, got: self.messages.append((got.topic, json.loads(got.payload)))
        client.on_subscribe = lambda *_: subscribed.set()
        client.connect("127.0.0.1", self.port)
        client.subscribe("#", qos=1)
        client.loop_start()
        assert subscribed.wait(PATIENCE)

    def start(self):
        self._process = subprocess.Popen([MOSQUITTO, "-c", self._config], stderr=subprocess.DEVNULL)
        eventually(self._listens)

    def _listens(self):
        assert self._process.poll() is None, "mosquitto has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()
        self.stop()

    def events(self):
        """Less repeats of a key."""
        return list({event["key"]: event for _, event in list(self.messages)}.values())


class Webhook(http.server.ThreadingHTTPServer):
    """Answers with `status` or by the key in `answers`, once `open` is set. Then it hangs up unannounced."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Posted)
        self.url = f"http://site:hunter2@127.0.0.1:{self.server_port}/hunter2?token=hunter2"
        self.status, self.open, self.events, self.headers = 204, threading.Event(), [], queue.SimpleQueue()
        self.answers, self.hung_up = {}, threading.Semaphore(0)
        self.open.set()
        self.handle_error = lambda *_: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def shutdown_request(self, request):
        super().shutdown_request(request)
        self.hung_up.release()

    def close(self):
        self.open.set()
        self.shutdown()
        self.server_close()


class _Posted(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.close_connection = True
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.headers.put(self.headers)
        self.server.open.wait()
        if (status := self.server.answers.get(event["key"], self.server.status)) is None:
            return
        if status < 300:
            self.server.events.append(event)
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


class Track(subprocess.Popen):
    """`streamproc track --config`, killed on the way out."""

    def __init__(self, path, *flags):
        self._log = path.with_name("track.log")
        with self._log.open("w") as log:
            super().__init__(
                [sys.executable, "-m", "streamproc", "track", "--config", path, *flags], stderr=log
            )

    @property
    def log(self):
        return self._log.read_text()

    def until(self, condition):
        def holds():
            value = condition()
            assert value or self.poll() is None, self.log
            return value

        return eventually(holds)

    def __exit__(self, *_):
        self.kill()
        self.wait()
        print(self.log)


def rows(path):
    """The whole lines so far."""
    with contextlib.suppress(FileNotFoundError):
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
    return []


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def lose_sessions(server, folder):
    """Kill a server, and start it again with an empty state folder."""
    server.kill()
    server.env = server.env | {"XDG_STATE_HOME": str(folder / "empty")}
    server.start()
