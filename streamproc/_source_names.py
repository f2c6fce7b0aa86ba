"""The names of files and URLs, without the passwords and tokens that URLs hold."""

import os
import re
from urllib.parse import unquote

from streamproc._text import escaped

HIDDEN = "..."

_HOST = re.compile(r"(\[[\w:.%]+\]|[\w.-]*)(:\d{0,5})?")
_MISTYPED_SCHEME = r"\W*(?:(?:rtsp|rtmp|http)s? ?[:;/\\]+|\w{2,}(?::[/\\]+|;?//))"
# A mistyped scheme, a login, a host with a path, or a query.
_SIGN_OF_A_URL = re.compile(
    rf"^{_MISTYPED_SCHEME}|[:;].*@|^\w.*@.*(/|:\d|\.\d+\.)|^(//)?[\w-]+([.:][\w-]+)+/|\?.*=", re.I | re.S
)
# Some cameras take the password in the path. It may hold a slash, as a token may not.
_NAMED_SECRET = re.compile(r"(pass\w*|pwd)[=:][^&;]*|(token|key|auth|secret|sig\w*|session\w*)=[^&;/]*", re.I)
_BEFORE_A_SECRET = {"token", "key", "apikey", "auth", "secret", "password", "admin"}
# Parts of ordinary names that are no words: the field's abbreviations, and dates with times.
_JARGON = re.compile(r"h26[45]|m?jpe?g|mpeg|rtsp|rtmp|https?|hls|cctv|[dn]vr|ptz|20\d{6}(T?\d{4,9}Z?)?", re.I)


def shown(source: str) -> str:
    """A source's name, fit for one line of a terminal and without a URL's secrets."""
    return "standard input" if source == "-" else escaped(without_secrets(source))


def is_url(source: str) -> bool:
    """Whether the source is a URL, or was meant to be one: it names no file, and has part of a URL's form."""
    return "://" in source or bool(_SIGN_OF_A_URL.search(source) and not os.path.exists(source))


def is_host(text: str) -> bool:
    """Whether the text is a host, with or without a port."""
    return _HOST.fullmatch(text) is not None


def without_secrets(source: str) -> str:
    """A file's name as it is, or a URL without its login, its query and any token in its path."""
    if not is_url(source):
        return source
    scheme = found[1] if (found := re.match(r"\s*([a-zA-Z+]{1,12}://)", source)) else ""
    # People type passwords unescaped, so all before the last @ may be one.
    login, _, place = source.strip().rpartition("@")
    place = re.sub(f"^{_MISTYPED_SCHEME}|^//", "", place.removeprefix(scheme), count=1, flags=re.I)
    host, *path = _NAMED_SECRET.sub(_hide_value, re.split("[?#]", place)[0]).replace("\\", "/").split("/")
    # After a ?, the @ may have been part of a query. What is no host may be a login that lacks its @.
    if "?" in login or not is_host(host):
        return scheme + HIDDEN
    hidden = (
        HIDDEN if before.lower() in _BEFORE_A_SECRET or _may_be_secret(segment) else segment
        for before, segment in zip(["", *path], path, strict=False)
    )
    return scheme + "/".join([host, *hidden])


def _hide_value(named_secret: re.Match[str]) -> str:
    return f"{named_secret[1] or named_secret[2]}={HIDDEN}"


def _may_be_secret(segment: str) -> bool:
    """Whether a segment of a URL's path is anything but words and short numbers."""
    text = _NAMED_SECRET.sub("", unquote(segment))
    if re.search(r"secret|token|passw|[a-z]:[^/]", text, re.I):
        return True
    runs = re.findall(r"[a-zA-Z0-9]+", _JARGON.sub(" ", re.sub(r"\.\w{1,5}$", "", text)))
    # Stream keys come in short groups, as in "a1b2-c3d4-e5f6".
    groups = [run for run in runs if len(run) == 4 and not run.isdigit()]
    return (len(groups) >= 3 and not all(map(_is_word, groups))) or any(map(_looks_random, runs))


def _looks_random(run: str) -> bool:
    """Whether a run of letters and digits is more like a token than a name. In doubt, it is a token."""
    if len(run) < 6 or run.isdigit():
        return len(run) > 13  # A time in Unix milliseconds has 13 digits.
    if re.fullmatch(r"[\da-fA-F]{8,}|[\da-z]{16,}|[\dA-Z]{16,}", run):
        return True
    pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", run)
    non_words = [piece for piece in pieces if not piece.isdigit() and not _is_word(piece)]
    if len(pieces) < 4:
        return sum(map(len, non_words)) >= 5
    return bool(non_words) or max(map(len, pieces)) < 4


def _is_word(text: str) -> bool:
    """Whether the text could be pronounced, as a word or a few words run together."""
    consonants = re.findall(r"[^aeiouy]+", text.lower())
    longest, count = max(map(len, consonants), default=0), sum(map(len, consonants))
    return text.isalpha() and 3 <= len(text) < 20 and longest <= 4 and count <= 0.8 * len(text)
