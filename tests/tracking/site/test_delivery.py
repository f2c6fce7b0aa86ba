"""From the outbox to each kind of receiver, with no camera."""

import contextlib
import json
import math
import queue

import pytest

from streamproc import SetupError
from streamproc_tracking._site.config import ReceiverConfig
from streamproc_tracking._site.delivery import EventDelivery, resend_refused
from streamproc_tracking._site.outbox import BacklogLimit, EventOutbox
from streamproc_tracking._site.senders import sender_for
from tests.servers import PATIENCE, eventually
from tests.tracking.peers import Broker, needs_mosquitto, rows


def events(*numbers, camera="door"):
    return [{"camera": camera, "key": f"k{number}"} for number in numbers]


@pytest.fixture
def outbox(tmp_path):
    with contextlib.closing(EventOutbox(tmp_path / "site.sqlite")) as opened:
        yield opened


@pytest.fixture
def deliver(outbox):
    """Starts a delivery, and gives a function that publishes and one that waits for its next line."""
    with contextlib.ExitStack() as stack:

        def start(**keys):
            receiver, said = ReceiverConfig(**keys), queue.SimpleQueue()
            outbox.limits = {"r": BacklogLimit(receiver.backlog or math.inf, receiver.backlog_mb * 1e6)}
            stack.callback(EventDelivery("r", sender_for(receiver), outbox, said.put).stop)
            return lambda new: outbox.commit("door", None, {}, new), lambda: said.get(timeout=PATIENCE)

        yield start


def test_the_outbox_keeps_its_backlogs_for_the_next_process(outbox, tmp_path):
    size = len(json.dumps(*events(1)))
    outbox.limits = {"count": BacklogLimit(2, math.inf), "bytes": BacklogLimit(math.inf, 3 * size)}
    outbox.commit("door", None, {}, events(1, 2, 3, 4))
    outbox.remove("bytes", outbox.oldest("bytes", 1))
    with pytest.raises(SetupError, match="another `streamproc track`"):
        EventOutbox(tmp_path / "site.sqlite")
    assert outbox.dropped() == {"count": 2, "bytes": 1}
    outbox.close()
    with contextlib.closing(EventOutbox(tmp_path / "site.sqlite")) as again:
        assert again.waiting() == {"count": 2, "bytes": 2}
        again.limits = {"bytes": BacklogLimit(math.inf, 3 * size)}
        again.commit("door", None, {}, events(5, 6))
        assert list(again.oldest("bytes", 10).values()) == events(4, 5, 6)


def test_the_default_backlog_is_not_limited_by_a_count(deliver, outbox, webhook):
    webhook.close()
    deliver(webhook=webhook.url)[0](events(*range(110_000)))
    assert outbox.waiting() == {"r": 110_000} and not outbox.dropped()


def test_a_file_that_is_no_outbox_is_left_alone(tmp_path):
    (path := tmp_path / "site.sqlite").write_text("notes\n" * 99)
    with pytest.raises(SetupError, match="not a database"):
        EventOutbox(path)
    assert path.read_text() == "notes\n" * 99


def test_a_file_is_added_to_after_a_torn_line(deliver, outbox, tmp_path):
    (path := tmp_path / "events.jsonl").write_text('{"key": "k')
    deliver(file=str(path))[0](events(1, 2))
    eventually(lambda: not outbox.waiting())
    assert [json.loads(line) for line in path.read_text().splitlines()[1:]] == events(1, 2)


@pytest.mark.parametrize("status", [302, 500])
def test_a_webhook_that_fails_is_reported_and_then_gets_everything_in_order(deliver, webhook, status):
    webhook.status = status
    publish, next_line = deliver(webhook=webhook.url, headers={"X-Site": "shop"})
    publish(events(1, 2, 3))
    assert next_line() == f"receiver r: it answers with status {status}; 3 events wait"
    webhook.status = 200
    assert "it is back" in next_line()
    eventually(lambda: webhook.events == events(1, 2, 3))
    headers = webhook.headers.get()
    assert (headers["Idempotency-Key"], headers["X-Site"]) == ("k1", "shop")
    assert headers["Authorization"] == "Basic c2l0ZTpodW50ZXIy"


def test_a_stalled_receiver_holds_nobody_up_and_its_losses_are_told(deliver, webhook):
    webhook.open.clear()
    publish, next_line = deliver(webhook=webhook.url, backlog=2)
    publish(events(1))
    webhook.headers.get(timeout=PATIENCE)
    publish(events(2, 3, 4, 5))
    webhook.open.set()
    assert "3 of the oldest were dropped" in next_line()
    eventually(lambda: webhook.events == events(1, 4, 5))


def test_a_webhook_that_is_down_is_named_without_its_url(deliver, webhook):
    webhook.close()
    publish, next_line = deliver(webhook=webhook.url)
    publish(events(1))
    assert next_line() == "receiver r: Connection refused; 1 events wait"


@needs_mosquitto
@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_a_broker_gets_what_came_while_it_was_down(deliver, broker, protocol):
    publish, next_line = deliver(mqtt=broker.url, topic="shop", protocol=protocol)
    publish(events(1, camera="a/+#b é"))
    eventually(broker.events)
    broker.stop()
    publish(events(*range(2, 252)))
    assert "events wait" in (line := next_line()) and "hunter" not in line
    broker.start()
    eventually(lambda: len(broker.events()) == 251)
    assert broker.events()[1:] == events(*range(2, 252))
    assert broker.messages[0][0] == "shop/a%2F%2B%23b é"


@needs_mosquitto
def test_a_broker_s_refusal_is_told(deliver, broker):
    publish, next_line = deliver(mqtt=broker.url.replace("hunter", "wrong"))
    publish(events(1))
    assert next_line() == "receiver r: the broker says: Not authorized; 1 events wait"


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr("streamproc_tracking._site.delivery._MAX_PAUSE_SECONDS", 0.001)


def refused(tmp_path):
    return [each["event"] for each in rows(tmp_path / "site.refused.jsonl")]


@pytest.mark.parametrize("status", [400, 409, 422, 403, 500, 503, None])
def test_no_event_holds_up_the_rest_and_one_that_is_refused_can_be_sent_again(
    hurried, deliver, outbox, webhook, tmp_path, status
):
    webhook.answers = dict.fromkeys(["k2", "k3", "k5"], status)
    deliver(webhook=webhook.url)[0](events(*range(1, 30)))
    eventually(lambda: not outbox.waiting())
    assert refused(tmp_path) == events(2, 3, 5) and len(webhook.events) == 26
    webhook.answers = {}
    assert resend_refused(outbox) == 3 and refused(tmp_path) == []
    eventually(lambda: webhook.events[26:] == events(2, 3, 5))


def test_a_409_for_an_event_that_may_have_arrived_is_no_refusal(hurried, deliver, outbox, webhook, tmp_path):
    webhook.answers = {"k2": 504}
    publish, next_line = deliver(webhook=webhook.url)
    publish(events(1, 2))
    assert "504" in next_line()
    webhook.answers = {"k2": 409}
    publish(events(3))
    eventually(lambda: not outbox.waiting())
    assert webhook.events == events(1, 3) and refused(tmp_path) == []


def test_a_409_is_a_refusal_on_a_first_request_and_on_a_connection_that_was_closed(webhook):
    webhook.status = 409
    with contextlib.closing(sender_for(ReceiverConfig(webhook=webhook.url))) as sender:
        for number in 1, 2, 3:
            assert [str(each) for each in sender.send(events(number))] == ["it answers with status 409"]
            assert webhook.hung_up.acquire(timeout=PATIENCE)


def test_an_outage_of_any_length_puts_no_event_aside(hurried, deliver, outbox, webhook, tmp_path):
    webhook.status = 500
    deliver(webhook=webhook.url)[0](events(1, 2, 3))
    eventually(lambda: webhook.headers.qsize() > 60)
    webhook.status = 200
    eventually(lambda: not outbox.waiting())
    assert sorted(webhook.events, key=str) == events(1, 2, 3) and refused(tmp_path) == []


def test_a_webhook_that_closes_idle_connections_is_not_failing(outbox, webhook):
    sender = sender_for(ReceiverConfig(webhook=webhook.url))
    for number in 1, 2, 3:
        assert list(sender.send(events(number))) == [None]
        assert webhook.hung_up.acquire(timeout=PATIENCE)
    sender.close()
    assert webhook.events == events(1, 2, 3)


@needs_mosquitto
def test_a_broker_s_receive_maximum_is_kept_to(deliver, monkeypatch, tmp_path):
    from paho.mqtt.client import Client

    unacknowledged, publish = [], Client.publish

    def counting(client, *args, **keys):
        unacknowledged.append(len(client._out_messages))
        return publish(client, *args, **keys)

    monkeypatch.setattr(Client, "publish", counting)
    with contextlib.closing(Broker(tmp_path, "max_inflight_messages 3")) as broker:
        deliver(mqtt=broker.url)[0](events(*range(60)))
        eventually(lambda: broker.events() == events(*range(60)))
    # paho forgets a message just after it has reported its acknowledgement.
    assert len(unacknowledged) == 60 and max(unacknowledged) <= 3


@needs_mosquitto
def test_what_a_broker_will_not_take_is_kept_aside(hurried, deliver, outbox, tmp_path):
    (tmp_path / "acl").write_text("user site\ntopic read #\ntopic write streamproc/door\n")
    forbidden, large = events(2, camera="yard"), [events(4)[0] | {"name": "x" * 2000}]
    with contextlib.closing(Broker(tmp_path, f"acl_file {tmp_path}/acl", "max_packet_size 1000")) as broker:
        deliver(mqtt=broker.url)[0]([*events(1), *forbidden, *events(3), *large, *events(5, 6)])
        eventually(lambda: not outbox.waiting() and len(broker.events()) == 4)
    assert refused(tmp_path) == forbidden + large
