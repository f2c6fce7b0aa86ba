"""The states of a session, and the transitions that are allowed between them."""

import enum


class SessionState(enum.Enum):
    #: It needs a worker.
    WAITING = enum.auto()
    PLACED = enum.auto()
    #: Its worker has been asked to save it and let it go.
    LEAVING = enum.auto()
    #: It is off its worker, and the record that says that it is asleep has yet to be committed.
    SAVING = enum.auto()
    #: Its state is in the store. It stays in this process only for as long as a client or a viewer does.
    ASLEEP = enum.auto()
    #: The store has been asked to mark it as awake, and for its snapshot.
    WAKING = enum.auto()
    #: Only its last answers are kept, until the client has them.
    ENDED = enum.auto()
    FORGOTTEN = enum.auto()


WAITING, PLACED, LEAVING, SAVING, ASLEEP, WAKING, ENDED, FORGOTTEN = SessionState

#: docs/architecture.md draws these.
TRANSITIONS = {
    WAITING: {PLACED, SAVING, ENDED},
    PLACED: {LEAVING, WAITING, ENDED},
    LEAVING: {PLACED, WAITING, ENDED},
    SAVING: {ASLEEP, WAITING, ENDED},
    ASLEEP: {WAKING, WAITING, FORGOTTEN, ENDED},
    WAKING: {WAITING, ENDED},
    ENDED: {FORGOTTEN},
}
