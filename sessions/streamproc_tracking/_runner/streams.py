"""Opens a source's stream on a server that other sites and commands may be using too."""

import secrets
from collections.abc import Callable

from streamproc import Client, Session, StreamBusy


def open_stream(
    client: Client, name: str, own_uid: str | None, open_as: Callable[[str], Session], *, kept: bool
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
    return open_as(f"{name}-{secrets.token_hex(3)}")
