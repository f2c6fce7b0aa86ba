"""The three ways to hand events over: a file, a webhook and an MQTT broker."""

import asyncio
import json
import os
import queue
import re
import ssl
import sys
import threading
from collections.abc import Iterator
from typing import Any, Protocol
from urllib.parse import quote, unquote, urlsplit

from streamproc.commands import needs_extra
from streamproc_tracking._runner.store import Event
from streamproc_tracking._site.config import ReceiverConfig

_ANSWER_SECONDS = 10.0
#: Statuses that reject the request's content, and those by which a server says that it is busy or down.
_REJECTING, _BUSY = (400, 409, 413, 415, 422), (408, 429, 502, 503, 504)
#: An event is suspected after this many failures: about 6 s of tries, or over a minute for a busy server.
_PATIENCE, _PATIENCE_IF_BUSY = 7, 20
#: MQTT 5's reason codes that reject one message: not authorised, and an invalid topic or payload.
_MQTT_REJECTING = (0x87, 0x90, 0x99)
_APPENDING = threading.Lock()


class EventRejected(OSError):
    """The receiver works, and will never take this event."""


class EventFailed(OSError):
    """The receiver was reached and did not take the event. The fault may be the event's, or its own."""

    def __init__(self, reason: str, patience: int = _PATIENCE) -> None:
        super().__init__(reason)
        self.patience = patience


class EventSender(Protocol):
    #: The most events for one `send`.
    batch: int

    def send(self, events: list[Event]) -> Iterator[EventRejected | None]:
        """Gives None for each event once it is safe, or its rejection. Raises OSError for the rest."""

    def close(self) -> None: ...


def sender_for(receiver: ReceiverConfig) -> EventSender:
    """Connects to nothing yet."""
    if receiver.file is not None:
        return _FileSender(receiver.file)
    trust = ssl.create_default_context(cafile=receiver.ca_cert)
    return _WebhookSender(receiver, trust) if receiver.webhook else _MqttSender(receiver, trust)


def append_lines(path: str, values: list[Any]) -> None:
    """Add JSON lines to a file, and wait for the disk. It is opened each time, so that it can be rotated."""
    text = "".join(json.dumps(value) + "\n" for value in values).encode()
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "ab") as pipe:
            pipe.write(text)
        return
    with _APPENDING, open(path, "a+b") as file:
        # A full disk can leave half a line, which must not take the next one with it.
        file.seek(max(file.tell() - 1, 0))
        file.write(text if file.read(1) in (b"", b"\n") else b"\n" + text)
        file.flush()
        os.fsync(file.fileno())


class _FileSender:
    batch = 1000

    def __init__(self, path: str) -> None:
        self._path = path

    def send(self, events: list[Event]) -> Iterator[None]:
        if self._path == "-":
            print("".join(json.dumps(event) + "\n" for event in events), end="", file=sys.stdout, flush=True)
        elif events:
            append_lines(self._path, events)
        return iter([None] * len(events))

    def close(self) -> None:
        pass


class _WebhookSender:
    batch = 1

    def __init__(self, receiver: ReceiverConfig, trust: ssl.SSLContext) -> None:
        self._receiver, self._trust = receiver, trust
        self._runner = asyncio.Runner()
        self._session: Any = None
        #: Whether the last request was answered, so that its connection may have been kept.
        self._answered = False
        #: The keys of events whose last request failed, and may have been acted on all the same.
        self._maybe_sent: set[str] = set()

    def send(self, events: list[Event]) -> Iterator[EventRejected | None]:
        for event in events:
            try:
                status = self._runner.run(self._post(event))
                answer = f"it answers with status {status}"
                if status not in _REJECTING and not 200 <= status < 300:
                    raise EventFailed(answer, _PATIENCE_IF_BUSY if status in _BUSY else _PATIENCE)
            except EventFailed:
                self._maybe_sent.add(event["key"])
                raise
            # After a failed request, 409 says that the event did arrive. Any other 409 is kept aside.
            arrived = status < 300 or (status == 409 and event["key"] in self._maybe_sent)
            self._maybe_sent.discard(event["key"])
            yield None if arrived else EventRejected(answer)

    async def _post(self, event: Event) -> int:
        import aiohttp

        self._session = self._session or aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_ANSWER_SECONDS))
        headers = self._receiver.headers | {"Idempotency-Key": quote(event["key"])}
        reused, self._answered = self._answered, False
        try:
            # A redirect would be followed as a GET, without the event.
            async with self._session.post(
                self._receiver.webhook, json=event, headers=headers, ssl=self._trust, allow_redirects=False
            ) as response:
                self._answered = True
                return int(response.status)
        # The library's own messages repeat the URL, any part of which may be a secret.
        except aiohttp.ClientConnectorCertificateError as error:
            raise error.certificate_error from None
        except aiohttp.ClientConnectorError as error:
            raise error.os_error from None
        except (TimeoutError, aiohttp.ClientError, ValueError) as error:
            if isinstance(error, TimeoutError):
                raise EventFailed(f"no answer in {_ANSWER_SECONDS:g} s") from None
            if reused and isinstance(error, aiohttp.ClientConnectionError):
                return await self._post(event)  # The server had closed the idle connection.
            raise EventFailed(f"the request failed with {type(error).__name__}") from None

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
        #: The reason code and the properties of each of the broker's answers, and None when it hangs up.
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        #: The most messages that may be unacknowledged: the broker's Receive Maximum, which paho ignores.
        self._window = 1

    def send(self, events: list[Event]) -> Iterator[EventRejected | None]:
        try:
            if events and (self._client is None or not self._client.is_connected()):
                self._connect()
            for start in range(0, len(events), self._window):
                for event in (some := events[start : start + self._window]):
                    self._publish(event)
                for _ in some:
                    reason, _properties = self._await_answer(EventFailed)
                    if reason.is_failure and reason.value not in _MQTT_REJECTING:
                        raise EventFailed(f"the broker says: {reason}")
                    yield EventRejected(f"the broker says: {reason}") if reason.is_failure else None
        except BaseException:
            # The library would send its own copies later, out of order.
            self.close()
            raise

    def _publish(self, event: Event) -> None:
        # A camera's name is one level of the topic, whatever it holds.
        level = re.sub(r"[%/+#\x00-\x1f\x7f-\x9f]", lambda found: quote(found[0], ""), event["camera"])
        self._client.publish(f"{self._receiver.topic}/{level}", json.dumps(event), qos=1)

    def _connect(self) -> None:
        from paho.mqtt import client as mqtt
        from paho.mqtt.enums import CallbackAPIVersion

        self.close()
        url = urlsplit(self._receiver.mqtt or "")
        protocol = mqtt.MQTTv5 if self._receiver.protocol == "5" else mqtt.MQTTv311
        self._client = client = mqtt.Client(
            CallbackAPIVersion.VERSION2, protocol=protocol, reconnect_on_failure=False
        )
        self._answers = answers = queue.SimpleQueue[Any]()
        client.on_connect = client.on_publish = lambda *arguments: answers.put(arguments[-2:])
        client.on_disconnect = lambda *_: answers.put(None)
        if url.username:
            client.username_pw_set(unquote(url.username), url.password and unquote(url.password))
        if secure := url.scheme == "mqtts":
            client.tls_set_context(self._trust)
        client.connect(url.hostname or "", url.port or (8883 if secure else 1883))
        client.loop_start()
        reason, properties = self._await_answer(OSError)
        if reason.is_failure:
            raise OSError(f"the broker says: {reason}")
        self._window = max(1, getattr(properties, "ReceiveMaximum", self.batch))

    def _await_answer(self, failure: type[OSError]) -> Any:
        try:
            answer = self._answers.get(timeout=_ANSWER_SECONDS)
        except queue.Empty:
            raise failure(f"no answer in {_ANSWER_SECONDS:g} s") from None
        if answer is None:
            raise failure("the broker hung up")
        return answer

    def close(self) -> None:
        if (client := self._client) is not None:
            self._client = None
            client.disconnect()
            client.loop_stop()
