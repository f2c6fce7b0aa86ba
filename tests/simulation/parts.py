"""The parts in a model of a store, and the rule that they are held to."""

from streamproc._protocol import manifest


def collect(parts, record):
    """What is left of a session's parts once its record is written."""
    assert not manifest.missing(record.snapshot, parts), "a record lists a part that the store lacks"
    return {digest: parts[digest] for digest in manifest.sizes(record.snapshot)}


def read(parts, digests):
    return {digest: parts[digest] for digest in digests if digest in parts}
