"""Snapshots may be pickles, so a gateway trusts only what one of its secrets has signed."""

import hashlib
import hmac
import os
from collections.abc import Iterable

from streamproc._children import STATE_SECRET
from streamproc.errors import SetupError

_SIGNATURE_BYTES = 32


def fingerprint(parts: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.digest()


class Signer:
    """Signs with the first of its secrets, and accepts any. A signature holds for one `purpose` only."""

    def __init__(self, secrets: str | None = None) -> None:
        """`secrets` are separated by commas, and come from the environment unless they are given."""
        text = os.environ.get(STATE_SECRET, "") if secrets is None else secrets
        self._keys = [os.fsencode(each.strip()) for each in text.split(",") if each.strip()]
        if not self._keys:
            raise SetupError(
                f"a state database needs {STATE_SECRET}, the same on every gateway; "
                "`openssl rand -hex 32` makes one"
            )

    def sign(self, purpose: str, data: bytes) -> bytes:
        return _mac(self._keys[0], purpose, data)

    def accepts(self, purpose: str, data: bytes, signature: bytes) -> bool:
        return any(hmac.compare_digest(_mac(key, purpose, data), signature) for key in self._keys)

    def seal(self, purpose: str, data: bytes) -> bytes:
        return self.sign(purpose, data) + data

    def unseal(self, purpose: str, sealed: bytes) -> bytes | None:
        signature, data = sealed[:_SIGNATURE_BYTES], sealed[_SIGNATURE_BYTES:]
        return data if self.accepts(purpose, data, signature) else None


def _mac(key: bytes, purpose: str, data: bytes) -> bytes:
    # Unlike `hmac.digest`, this keeps the GIL for short data, and does not have to win it back.
    return hmac.new(key, fingerprint([purpose.encode(), data]), "sha256").digest()
