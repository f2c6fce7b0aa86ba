"""From the outbox to each kind of receiver, with no camera."""

import contextlib
import json
import queue

import pytest

from streamproc import SetupError
from streamproc_tracking._site.config import ReceiverConfig
from streamproc_tracking._site.delivery import EventDelivery
from streamproc_tracking._site.outbox import EventOutbox
from streamproc_tracking._site.senders import sender_for
from tests.servers import PATIENCE, eventually
from tests.tracking.peers import needs_mosquitto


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
            outbox.address_to({"r": receiver.backlog})
            delivery = EventDelivery("r", sender_for(receiver), outbox, said.put)
            stack.callback(delivery.stop)
            return lambda new: (outbox.add("door", new, {}), delivery.wake()), lambda: said.get(
                timeout=PATIENCE
            )

        yield start


def test_the_outbox_keeps_backlogs_counts_and_keys_for_the_next_process(outbox, tmp_path):
    outbox.address_to({"a": 2, "b": 10})
    outbox.add("door", events(1, 2, 3), {"line": {"in": 3}})
    outbox.delivered("b", min(outbox.oldest("b", 1)))
    with pytest.raises(SetupError, match="another `streamproc track`"):
        EventOutbox(tmp_path / "site.sqlite")
    assert outbox.dropped() == {"a": 1}
    outbox.close()
    with contextlib.closing(EventOutbox(tmp_path / "site.sqlite")) as again:
        assert again.counts("door") == {"line": {"in": 3}} and again.waiting() == {"a": 2, "b": 2}
        again.address_to({"b": 10})
        again.add("door", events(1, 3, 4), {})
        assert list(again.oldest("b", 10).values()) == events(2, 3, 4)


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
