"""The three ways to hand events over. `send` returns once they are safe, or raises OSError."""

import asyncio
import json
import os
import queue
import re
import ssl
import sys
from typing import Any, Protocol
from urllib.parse import quote, unquote, urlsplit

from streamproc.commands import needs_extra
from streamproc_tracking._site.config import ReceiverConfig
from streamproc_tracking._site.outbox import Event

_ANSWER_SECONDS = 10.0


class EventSender(Protocol):
    #: The most events for one `send`. After a failure, all of them are sent again.
    batch: int

    def send(self, events: list[Event]) -> None: ...
    def close(self) -> None: ...


def sender_for(receiver: ReceiverConfig) -> EventSender:
    """Connects to nothing yet."""
    if receiver.file is not None:
        return _FileSender(receiver.file)
    trust = ssl.create_default_context(cafile=receiver.ca_cert)
    return _WebhookSender(receiver, trust) if receiver.webhook else _MqttSender(receiver, trust)


class _FileSender:
    batch = 1000

    def __init__(self, path: str) -> None:
        self._path = path

    def send(self, events: list[Event]) -> None:
        text = "".join(json.dumps(event) + "\n" for event in events)
        if self._path == "-":
            return print(text, end="", file=sys.stdout, flush=True)
        # Opened each time, so that it can be rotated.
        os.makedirs(os.path.dirname(self._path) or ".", exist_ok=True)
        with open(self._path, "ab") as file:
            file.write(self._end_of_torn_line() + text.encode())
            file.flush()
            if os.path.isfile(self._path):
                os.fsync(file.fileno())

    def _end_of_torn_line(self) -> bytes:
        """A full disk can leave half a line, which must not take the next one with it."""
        if not (os.path.isfile(self._path) and os.path.getsize(self._path)):
            return b""
        with open(self._path, "rb") as file:
            file.seek(-1, os.SEEK_END)
            return b"" if file.read(1) == b"\n" else b"\n"

    def close(self) -> None:
        pass


class _WebhookSender:
    batch = 1

    def __init__(self, receiver: ReceiverConfig, trust: ssl.SSLContext) -> None:
        self._receiver, self._trust = receiver, trust
        self._runner = asyncio.Runner()
        self._session: Any = None

    def send(self, events: list[Event]) -> None:
        for event in events:
            self._runner.run(self._post(event))

    async def _post(self, event: Event) -> None:
        import aiohttp

        self._session = self._session or aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_ANSWER_SECONDS))
        headers = self._receiver.headers | {"Idempotency-Key": quote(event["key"])}
        try:
            # A redirect would be followed as a GET, without the event.
            async with self._session.post(
                self._receiver.webhook, json=event, headers=headers, ssl=self._trust, allow_redirects=False
            ) as response:
                status = response.status
        # The library's own messages repeat the URL, any part of which may be a secret.
        except aiohttp.ClientConnectorCertificateError as error:
            raise error.certificate_error from None
        except aiohttp.ClientConnectorError as error:
            raise error.os_error from None
        except TimeoutError:
            raise OSError(f"no answer in {_ANSWER_SECONDS:g} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise OSError(f"the request failed with {type(error).__name__}") from None
        if not 200 <= status < 300:
            raise OSError(f"it answers with status {status}")

    def close(self) -> None:
        if self._session is not None:
            self._runner.run(self._session.close())
        self._runner.close()


class _MqttSender:
    batch = 100

    def __init__(self, receiver: ReceiverConfig, trust: ssl.SSLContext) -> None:
        with needs_extra("mqtt"):
            import paho.mqtt.client  # noqa: F401
        self._receiver, self._trust = receiver, trust
        self._client: Any = None
        #: The reason code of each of the broker's answers.
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def send(self, events: list[Event]) -> None:
        try:
            if self._client is None or not self._client.is_connected():
                self._connect()
            for event in events:
                # A camera's name is one level of the topic, whatever it holds.
                level = re.sub(
                    r"[%/+#\x00-\x1f\x7f-\x9f]", lambda found: quote(found[0], ""), event["camera"]
                )
                self._client.publish(f"{self._receiver.topic}/{level}", json.dumps(event), qos=1)
            for _ in events:
                self._await_answer()
        except OSError:
            # The library would send its own copies later, out of order.
            self.close()
            raise

    def _connect(self) -> None:
        from paho.mqtt import client as mqtt
        from paho.mqtt.enums import CallbackAPIVersion

        self.close()
        url = urlsplit(self._receiver.mqtt or "")
        protocol = mqtt.MQTTv5 if self._receiver.protocol == "5" else mqtt.MQTTv311
        self._client = client = mqtt.Client(
            CallbackAPIVersion.VERSION2, protocol=protocol, reconnect_on_failure=False
        )
        self._answers = queue.SimpleQueue()
        answers = self._answers
        client.on_connect = client.on_publish = lambda _, __, ___, reason, ____: answers.put(reason)
        client.on_disconnect = lambda *_: answers.put(None)
        if url.username:
            client.username_pw_set(unquote(url.username), url.password and unquote(url.password))
        if secure := url.scheme == "mqtts":
            client.tls_set_context(self._trust)
        client.connect(url.hostname or "", url.port or (8883 if secure else 1883))
        client.loop_start()
        self._await_answer()

    def _await_answer(self) -> None:
        try:
            reason = self._answers.get(timeout=_ANSWER_SECONDS)
        except queue.Empty:
            raise OSError(f"no answer in {_ANSWER_SECONDS:g} s") from None
        if reason is None:
            raise OSError("the broker hung up")
        if reason.is_failure:
            raise OSError(f"the broker says: {reason}")

    def close(self) -> None:
        if (client := self._client) is not None:
            self._client = None
            client.disconnect()
            client.loop_stop()
