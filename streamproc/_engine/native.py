"""The SDK's wire messages as calls of the port, whether they came by socket or from this process."""

from streamproc import errors
from streamproc._engine.port import Connection
from streamproc._protocol import wire

_MAX_PADDING_BYTES = 1024


def receive(connection: Connection, data: bytes | bytearray) -> None:
    try:
        message = wire.from_client(data)
    except errors.BadMessage as error:
        return connection.fail(error)
    if type(message) is wire.Frame:
        # The data is a view of the message, so padding around it would stay in the log uncounted.
        if len(data) - len(message.data) > _MAX_PADDING_BYTES:
            message.data = message.data.copy()
        return connection.submit(message)
    match message:
        case wire.Open():
            connection.open(message)
        case wire.Cancel():
            connection.cancel(message.seq)
        case wire.Ping():
            connection.ping(message.ack)
        case wire.Close():
            connection.close()
        case wire.Abort():
            connection.abort()
