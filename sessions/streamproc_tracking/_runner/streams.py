"""Opens a source's stream on a server that other sites and commands may be using too."""

import secrets
from typing import Protocol

from streamproc import Client, Session, SessionLost, StreamBusy


class SessionOpener(Protocol):
    def __call__(self, stream_id: str, *, adopt: bool = ...) -> Session: ...


def open_stream(
    client: Client, name: str, own_uid: str | None, open_as: SessionOpener, *, kept: bool
) -> Session:
    """A session under the ID `name` or, if that is somebody else's stream, under `name` and a suffix.

    A `kept` source has a state file with `own_uid`, that of its last session, and takes that stream again.
    Any other source replaces a stream that has no client, which is most likely its own last run's.
    """
    listed = {each["id"]: each["uid"] for each in client.streams("tracking", name)} if kept else {}
    own = next((id for id, uid in listed.items() if uid == own_uid), None)
    if own or name not in listed:
        try:
            session = open_as(own or name)
            if not session.adopted or session.uid == own_uid:
                return session
            session.detach()  # Somebody else has opened it since it was listed.
        except StreamBusy:
            if own:
                raise  # The server has not yet noticed that the last connection is gone.
        except SessionLost:
            if own:
                # The server keeps a state that it cannot read, until a session without `adopt` replaces it.
                open_as(own, adopt=False).close()
                return open_as(own)
    return open_as(f"{name}-{secrets.token_hex(3)}")
