"""The server's certificate."""

import logging
import ssl
from pathlib import Path
from typing import NoReturn

from streamproc.errors import SetupError

logger = logging.getLogger("streamproc")


class Certificate:
    def __init__(self, chain: Path, key: Path | None) -> None:
        """Without `key`, the private key is in the same file."""
        self._chain, self._key = chain, key
        self.context = self._load(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
        #: For gRPC's port, whose clients insist on being offered HTTP/2.
        self.http2_context = self._load(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
        self.http2_context.set_alpn_protocols(["h2"])

    def reload(self) -> None:
        """New connections get the files as they are now. Open ones go on."""
        try:
            # A load that fails halfway would spoil the context in use, so try a spare context first.
            self._load(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
            self._load(self.context)
            self._load(self.http2_context)
        except SetupError as error:
            logger.error("keeping the old certificate: %s", error)
        else:
            logger.info("reloaded the certificate")

    def _load(self, context: ssl.SSLContext) -> ssl.SSLContext:
        # The value of --key is never shown: somebody may have taken the flag for an API key's.
        for what, path in [(f"--cert {self._chain}", self._chain), ("the file given as --key", self._key)]:
            try:
                if path is not None:
                    path.open("rb").close()
            except OSError as error:
                raise SetupError(f"cannot read {what}: {error.strerror}") from None
        try:
            context.load_cert_chain(self._chain, self._key, _refuse_password)
        except ssl.SSLError as error:
            if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                raise SetupError("--key is not the private key of --cert") from None
            raise SetupError("--cert and --key must be a certificate and its private key, in PEM") from None
        return context


def _refuse_password() -> NoReturn:
    raise SetupError("--key is protected by a password; give a copy without one")
