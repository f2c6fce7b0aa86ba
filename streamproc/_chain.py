"""How a chain of handlers is written down: in code, and as text. `_worker/chain.py` runs one."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import ClassVar

from streamproc.errors import SetupError
from streamproc.handler import Handler

Stage = type[Handler] | str

#: A path may contain a +, so only a + that follows a complete stage separates two stages.
_FIRST_STAGE = re.compile(r"(?:([\w-]+)=)?(?:([\w-]+)(?=\+[^+]|$)|(.+?:\w+)(?=\+|$))\+?")


class Chained(Handler):
    """The base of what `chain` returns. A worker builds the stages, and never this class."""

    stages: ClassVar[Mapping[str, Stage]]


def chain(*stages: Stage, **named: Stage) -> type[Handler]:
    """One handler made of several. Each stage's frame is the result of the one before it.

    A stage is a class, or what `streamproc serve` takes. Its name, for options and settings, is its keyword,
    or else its class's name in lower case.
    """
    return _named([*((None, stage) for stage in stages), *named.items()])


def _named(stages: Iterable[tuple[str | None, Stage]]) -> type[Chained]:
    found: dict[str, Stage] = {}
    for name, stage in stages:
        if not isinstance(stage, str) and not (isinstance(stage, type) and issubclass(stage, Handler)):
            raise SetupError(f"a chain's stage is a handler's class or name, unlike {stage!r}")
        inner = parse(stage) if isinstance(stage, str) else stage
        own = stage.rpartition(":")[2] if isinstance(stage, str) else stage.__name__
        is_chain = inner is not None and issubclass(inner, Chained)
        for each, target in (stages_of(inner) if is_chain else {name or own.lower(): stage}).items():
            if each in found:
                raise SetupError(f"two stages are named {each!r}: name one, as in second={own}")
            found[each] = target
    if len(found) < 2:
        raise SetupError("a chain has two stages or more")
    return type("Chain", (Chained,), {"stages": found})


def stages_of(target: object) -> Mapping[str, Stage]:
    """Empty for anything but a chain."""
    chained = parse(target) if isinstance(target, str) else target
    return chained.stages if isinstance(chained, type) and issubclass(chained, Chained) else {}


def parse(text: str) -> type[Chained] | None:
    """The chain in `tracking+file.py:Class` or `a=tracking+b=file.py:Class`; None if it is one handler."""
    file, _, last = text.rpartition(":")
    if "+" not in text or (last.isidentifier() and os.path.isfile(file)):
        return None
    stages, at = [], 0
    while at < len(text):
        if (found := _FIRST_STAGE.match(text, at)) is None:
            raise SetupError(f"a stage is a handler's name or file.py:Class, unlike {text[at:]!r}")
        stages.append((found[1], found[2] or found[3]))
        at = found.end()
    return _named(stages) if len(stages) > 1 else None


def written(stages: Mapping[str, str]) -> str:
    """The chain as the text that `parse` reads."""
    return "+".join(f"{name}={target}" for name, target in stages.items())
