"""Many streams on one websocket. A channel carries what a stream's own connection would, unchanged.

Each websocket message is a list of entries, and each entry is a channel's number and one message.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from streamproc._protocol.wire import Count, Reader, reader

#: The number that stands for the connection itself.
CONNECTION = 0
#: The most entries in one message from a client.
MAX_ENTRIES = 1024
#: A longer name in a `Join` makes the whole list invalid.
MAX_NAME_LENGTH = 1024
#: What a message costs in credit beyond its bytes, since holding even an empty one takes memory.
ENTRY_BYTES = 64
#: A list is sent as soon as it holds this much.
BATCH_BYTES = 2**16


class _ChannelControl(msgspec.Struct, tag_field="type", gc=False):
    pass


class Join(_ChannelControl, tag="join"):
    handler: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
    stream_id: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
    #: The channel's first message.
    open: bytes


class Leave(_ChannelControl, tag="leave"):
    """The server answers with the same, once the stream has no client."""

    #: Whether the client has read the channel's last message.
    clean: bool = False


class Credit(_ChannelControl, tag="credit"):
    """The channel may send this much more. For `CONNECTION`: what each channel starts with."""

    bytes: int


FromClient = tuple[Count, bytes | Join | Leave]
FromServer = tuple[int, bytes | Credit | Leave]

from_client: Reader[list[FromClient]] = reader(
    Annotated[list[FromClient], Meta(max_length=MAX_ENTRIES)], "not a valid list of entries"
)
from_server: Reader[list[FromServer]] = reader(list[FromServer], "the server sent no valid list of entries")
