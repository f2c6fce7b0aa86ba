"""A handler's exception reaches clients and viewers without the passwords that a library put in it."""

import pytest

import streamproc
from streamproc._worker.faults import describe, trace


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cannot reach postgresql://app:S3cret@db/events", "cannot reach postgresql://app:***@db/events"),
        ("'rtsp://admin:p@ss/w#rd@10.0.0.2:554/a' failed", "'rtsp://admin:***@10.0.0.2:554/a' failed"),
        (
            "redis://:S3cret@cache and amqp://me@host:S3cret@mq",
            "redis://:***@cache and amqp://me@host:***@mq",
        ),
        ("https://0123456789abcdefghijklmn@git/repo", "https://***@git/repo"),
        ("GET http://h/a?user=me&password=S3cret&x=1", "GET http://h/a?user=me&password=***&x=1"),
        ("http://h/?api_key=S3cret&X-Amz-Signature=S3cret", "http://h/?api_key=***&X-Amz-Signature=***"),
        ("nonnumeric port: 'S3cret@localhost'", "nonnumeric port: '***@localhost'"),
        ("rtsp://cam/user=admin_password=S3cret_channel=1", "rtsp://cam/user=admin_password=***"),
        ("rtsp://admin:S3 cret@cam/a", "rtsp://admin:***@cam/a"),
        (r'{"url": "rtsp:\/\/admin:S3cret@cam\/a"}', r'{"url": "rtsp:\/\/admin:***@cam\/a"}'),
        ("?src=rtsp%3A%2F%2Fadmin%3AS3cret%40cam", "?src=rtsp%3A%2F%2Fadmin%3A***%40cam"),
        ("host=db password='S3 cret' user=me", "host=db password=*** user=me"),
        (
            "http://host:8080/path and me@example.org, key=3",
            "http://host:8080/path and me@example.org, key=3",
        ),
    ],
)
def test_passwords_are_masked(text, shown):
    assert describe(ValueError(text)) == f"ValueError: {shown}"
    assert trace(ValueError(text)) == f"ValueError: {shown}\n"


def test_shortening_a_message_does_not_uncover_a_password():
    for padding in range(3960, 4000):
        assert "S3" not in describe(ValueError(f"{'x' * padding} https://user:S3cretS3cret@host"))


def test_neither_the_client_nor_the_list_of_streams_gets_one():
    class Sink(streamproc.Handler):
        async def process(self, stream, frame):
            raise ConnectionError("cannot reach postgresql://app:S3cret@db/events")

    with streamproc.local(Sink) as client, client.session("sink") as session:
        with pytest.raises(streamproc.HandlerError, match=r"app:\*\*\*@db"):
            session.submit(1).result()
        assert client.streams()[0]["last_error"].endswith("app:***@db/events")
