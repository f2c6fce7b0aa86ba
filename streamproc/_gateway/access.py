"""Who may do what: keys, the origins of pages, and host names."""

import base64
import contextlib
import hashlib
import hmac
import ipaddress
import itertools
import os
import re
import time
from collections import Counter
from collections.abc import Sequence
from http import HTTPStatus

from aiohttp import web

from streamproc._children import ADMIN_KEYS, API_KEYS
from streamproc._gateway.request import Refused, header, subprotocols
from streamproc._router.record import Caller
from streamproc.errors import SetupError

DEFAULT_STREAMS_PER_KEY = 1024
WRONG_KEYS_PER_MINUTE = 30
WRONG_KEY_DELAY_SECONDS = 1.0

_MAX_ADDRESSES = 10_000
_KEY_SUBPROTOCOL = "streamproc.key."
_OPENAI_SUBPROTOCOL = "openai-insecure-api-key."
_HOST = r"(\[[0-9a-f:.]+\]|[a-z0-9_.-]+)"


class TooManyWrongKeys(Refused):
    """The key is wrong, and its address has sent too many wrong keys."""


class _WrongKeys:
    """Counts wrong keys by address. The counts restart each minute."""

    def __init__(self) -> None:
        self._since = time.monotonic()
        self._counts: Counter[str] = Counter()

    def too_many(self, address: str) -> bool:
        if (now := time.monotonic()) - self._since > 60:
            self._since, self._counts = now, Counter()
        if address not in self._counts and len(self._counts) >= _MAX_ADDRESSES:
            return True
        self._counts[address] += 1
        return self._counts[address] > WRONG_KEYS_PER_MINUTE


class Access:
    def __init__(
        self,
        keys: Sequence[str] = (),
        admin_keys: Sequence[str] = (),
        *,
        max_streams_per_key: int = DEFAULT_STREAMS_PER_KEY,
        origins: Sequence[str] = (),
        hosts: Sequence[str] = (),
        allow_no_keys: bool = False,
    ) -> None:
        if max_streams_per_key < 1:
            raise SetupError(f"--max-streams-per-key must be 1 or more, not {max_streams_per_key}")
        # An admin's entry comes last, and so wins for a key that is in both lists.
        callers = dict(_entries(API_KEYS, keys, Caller(admin=False, max_streams=max_streams_per_key)))
        callers |= _entries(ADMIN_KEYS, admin_keys, Caller(admin=True, max_streams=max_streams_per_key))
        self._callers = [(_digest(key.encode()), caller) for key, caller in callers.items()]
        self._wrong_keys = _WrongKeys()
        self._origins = {_allowed_origin(origin) for origin in origins}
        self._hosts = {_allowed_host(host) for host in hosts}
        self._allow_no_keys = allow_no_keys
        self._checks_host = not self._callers

    def listen_on(self, host: str, address: str) -> None:
        """`address` is what `host` resolved to. Raises if other machines could connect without a key."""
        if self._callers or _is_loopback(address):
            self._hosts.add(host.lower())
        elif self._allow_no_keys:
            self._checks_host = bool(self._hosts)
        else:
            raise SetupError(
                f"--host {host} lets other machines in, and there are no keys: "
                f"set {API_KEYS}, or add --allow-no-keys to let in anyone"
            )

    def check_page(self, request: web.Request) -> str | None:
        """Refuse what a foreign web page could have sent. Returns the origin, if foreign but allowed."""
        host = header(request, "Host").lower()
        # The host is checked against DNS rebinding, in which a foreign page points its name at this machine.
        if self._checks_host and host and not self._knows(re.sub(r":\d+$", "", host)):
            reason = f"a server without keys does not answer to the name {host[:100]!r} (--allow-host)"
            raise Refused(HTTPStatus.FORBIDDEN, reason)
        origin = header(request, "Origin").lower()
        if not origin or _without_default_port(origin) in _own_origins(host):
            return None
        if _is_origin(origin) and not self._origins.isdisjoint(["*", _without_default_port(origin)]):
            return origin
        raise Refused(HTTPStatus.FORBIDDEN, f"pages from {origin[:100]!r} are not allowed (--allow-origin)")

    def _knows(self, name: str) -> bool:
        return name == "localhost" or name in self._hosts or _is_loopback(name.strip("[]"))

    def identify(self, request: web.Request) -> Caller:
        key = _presented_key(request) if self._callers else None
        if (caller := self.caller_for(key)) is None:
            raise self.refusal(key, request.remote or "")
        return caller

    def caller_for(self, key: bytes | None) -> Caller | None:
        """A right key always passes, or one bad client behind a proxy would lock out all the others."""
        if not self._callers:
            return Caller()
        # Digests are all of one length, and every one is compared, so the time taken tells nothing.
        digest = _digest(key or b"")
        matches = [caller for known, caller in self._callers if hmac.compare_digest(known, digest)]
        return matches[0] if matches else None

    def refusal(self, key: bytes | None, address: str) -> Refused:
        """Why a key that stands for no caller is refused. It counts against the address."""
        if key is None:
            return Refused(HTTPStatus.UNAUTHORIZED, "this server needs an API key, and none was sent")
        if self._wrong_keys.too_many(address):
            reason = f"the API key is wrong, like over {WRONG_KEYS_PER_MINUTE} from this address in a minute"
            return TooManyWrongKeys(HTTPStatus.TOO_MANY_REQUESTS, reason)
        return Refused(HTTPStatus.UNAUTHORIZED, "the API key is not one of this server's")


def read_keys(variable: str) -> list[str]:
    text = os.environ.get(variable, "")
    keys = [key.strip() for key in text.split(",") if key.strip()]
    if text and not keys:
        raise SetupError(f"{variable} is set but holds no key")
    return keys


def _entries(variable: str, entries: Sequence[str], rights: Caller) -> dict[str, Caller]:
    """An entry is `KEY [space=NAME] [read-only]`. No message quotes one, since any word may be a key."""
    callers: dict[str, Caller] = {}
    for number, entry in enumerate(entries, 1):
        key, *words = entry.split() or [""]
        spaces = [word.removeprefix("space=") for word in words if re.fullmatch(r"space=[!-~]+", word)]
        read_only = "read-only" in words
        if not re.fullmatch(r"[!-~]+", key) or len(words) != min(1, len(spaces)) + read_only:
            raise SetupError(
                f"key {number} of {variable} has a space or is not ASCII; commas separate keys, "
                "and only space=NAME and read-only may follow one"
            )
        if read_only and rights.admin:
            raise SetupError(f"key {number} of {variable} is read-only, which an admin key cannot be")
        if read_only and not spaces:
            raise SetupError(f"key {number} of {variable} is read-only, so it needs space=NAME to watch in")
        caller = rights._replace(space=_space(spaces[0] if spaces else key), read_only=read_only)
        if callers.setdefault(key, caller) != caller:
            raise SetupError(f"key {number} of {variable} repeats an earlier one, with other rights")
    return callers


def bearer_key(authorization: str) -> bytes | None:
    scheme, _, key = authorization.partition(" ")
    return key.strip().encode(errors="replace") if scheme.lower() in ("bearer", "token") else None


def _presented_key(request: web.Request) -> bytes | None:
    if (sent := bearer_key(header(request, "Authorization"))) is not None:
        return sent
    # A browser can set no header on a websocket but this one.
    offered = subprotocols(request)
    # Deepgram's clients offer the key after its scheme, among other subprotocols.
    for scheme, key in itertools.pairwise(offered):
        if scheme in ("token", "bearer"):
            return key.encode(errors="replace")
    for each in offered:
        if each.startswith(_OPENAI_SUBPROTOCOL):
            return each.removeprefix(_OPENAI_SUBPROTOCOL).encode(errors="replace")
        if each.startswith(_KEY_SUBPROTOCOL):
            with contextlib.suppress(ValueError):
                return base64.urlsafe_b64decode(each.removeprefix(_KEY_SUBPROTOCOL) + "==")
            return b""
    return None


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _space(key: str) -> str:
    """A slow hash, since it is stored with sessions. For the same reason it must never change."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"streamproc space", 20_000, 16).hex()


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _is_origin(text: str) -> bool:
    # A page opened from a file has the origin "null".
    return bool(re.fullmatch(rf"null|[a-z][a-z0-9+.-]*://{_HOST}(:[0-9]+)?", text))


def _without_default_port(origin: str) -> str:
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _own_origins(host: str) -> list[str]:
    # Either scheme: a proxy may have ended TLS.
    return [_without_default_port(f"{scheme}://{host}") for scheme in ("http", "https")]


def _allowed_origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if origin != "*" and not _is_origin(origin):
        raise SetupError(f"--allow-origin takes an origin such as https://app.example.com, not {text!r}")
    return _without_default_port(origin)


def _allowed_host(text: str) -> str:
    if not re.fullmatch(_HOST, text.lower()):
        raise SetupError(f"--allow-host takes a name with no scheme or port, not {text!r}")
    return text.lower()
