"""The names of files and URLs, without the passwords and tokens that URLs hold.

A token can be anywhere in a URL's path. So a path is never shown, except for a last part that reads as a
plain name. Otherwise a hash of the path tells one URL from another.
"""

import hashlib
import os
import re
from urllib.parse import unquote

from streamproc._text import escaped

#: A well-formed URL. People type passwords unescaped, so the login reaches to the last @ before the path.
URL = re.compile(
    r"\s*(?P<scheme>[a-zA-Z][a-zA-Z+]*)://(?:[^/?#]*@)?(?P<host>\[[\w:.%]+\]|[\w.-]*)(?P<port>:\d{0,5})?"
    r"(?P<rest>[/?#].*?)?\s*",
    re.S,
)
# A mistyped scheme, a login, a host with a path, or a query.
_SIGN_OF_A_URL = re.compile(
    r"^\W*((rtsp|rtmp|http)s? ?[:;/\\]|\w{2,}(:[/\\]|;?//))|[:;].*@|^\w.*@.*(/|:\d|\.\d+\.)"
    r"|^(//)?(localhost|[\w-]+([.:][\w-]+)+)/|\?.*=",
    re.I | re.S,
)
# A last part of one or two short words or numbers, such as "front_door", "cam2" or "101", and its suffix.
_WORD = r"(?=\w)(?:[A-Z]?[a-z]{1,9})?\d{0,4}"
_PLAIN_LAST_PART = re.compile(rf"(.*/)({_WORD}(?:[-_]{_WORD})?)(\.[a-z][a-z\d]{{1,3}})?/?")
# In such a path even a plain word may be a secret, as in "/key/word" or "/user=me&password=a/word".
_SIGN_OF_A_SECRET = re.compile("=|secret|token|pass|key|auth", re.I)
_GIVEN_NAME = re.compile(r"(.+)#name=(.+?)\s*", re.S)


def shown(source: str) -> str:
    """A source's name, fit for one line of a terminal and without a URL's secrets."""
    return "standard input" if source == "-" else escaped(without_secrets(source))


def is_url(source: str) -> bool:
    """Whether the source is a remote URL, or was meant to be one: it names no file, and is partly a URL."""
    if source.startswith("file://"):
        return False
    return "://" in source or bool(_SIGN_OF_A_URL.search(source) and not os.path.exists(source))


def split_name(url: str) -> tuple[str, str | None]:
    """The URL without a final `#name=NAME`, and the name that the user has given it so."""
    return (named[1], unquote(named[2])) if (named := _GIVEN_NAME.fullmatch(url)) else (url, None)


def without_secrets(source: str) -> str:
    """A file's name as it is, or what is safe to show of a URL."""
    return _names(source)[0] if is_url(source) else source


def url_stem(url: str) -> str:
    """A URL's name for a stream or a file."""
    return _names(url)[1]


def _names(source: str) -> tuple[str, str]:
    """A URL's name in messages, and its stem."""
    source, given = split_name(source)
    if given:
        return given, given
    url = URL.fullmatch(source)
    # With an @ further on, what seems to be the host may be a part of a login.
    if url is None or "@" in (url["rest"] or ""):
        origin, host, path = "", "source", source.strip()
    else:
        origin, host = f"{url['scheme']}://{url['host']}{url['port'] or ''}/", url["host"].strip("[]")
        path = re.split("[?#]", url["rest"] or "")[0]
        if not path.strip("/"):
            return origin, host
    if origin and not _SIGN_OF_A_SECRET.search(path) and (plain := _PLAIN_LAST_PART.fullmatch(path)):
        return f"{origin}{'.../' * (plain[1] != '/')}{plain[2]}{plain[3] or ''}", plain[2]
    # The hash is a slow one, so that it does not help to guess a weak secret.
    digest = hashlib.pbkdf2_hmac("sha256", os.fsencode(path), host.encode(), 50_000, 4).hex()
    return f"{origin}...{digest}", f"{host}-{digest}"
