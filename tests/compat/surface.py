"""Describes the installed streamproc as its users see it. It runs on any release."""

import contextlib
import functools
import importlib
import importlib.metadata
import inspect
import io
import re
from pathlib import Path

import streamproc

MODULES = [
    *("streamproc", "streamproc.commands", "streamproc.media", "streamproc.protocols"),
    *("streamproc.tensors", "streamproc.testing", "streamproc_speech", "streamproc_tracking"),
]
#: Their settings and options are public, and are always given by name. How they use them is not public.
BUILT_IN_HANDLERS = {"Speech", "Tracking"}
#: Users make or subclass these. They are handed the other classes' instances.
CONSTRUCTED = {
    "Conversation",
    "Decoder",
    "Graphed",
    "Handler",
    "Job",
    "Refused",
    "Route",
    "StateTable",
    "Uploader",
}
SPECIAL = {"__enter__", "__aenter__", "__await__", "__call__", "__len__", "__iter__", "__aiter__"}


@functools.cache
def documented_words():
    """Every word and flag in the code of the checkout's user docs, and in its examples."""
    root = Path(streamproc.__file__).parent.parent
    pages = {root / "README.md", *root.glob("docs/*.md")} - {
        root / "docs/architecture.md",
        root / "docs/testing.md",
    }
    code = [each for page in pages for each in re.findall(r"(?s)```.*?```|`.*?`", page.read_text())]
    text = " ".join(code + [path.read_text() for path in root.glob("examples/*.py")])
    return {*re.findall(r"\w+", text), *re.findall(r"--[\w-]+", text)}


def documented_names():
    """The dotted name of each public thing that the docs show, with the parameters that they show."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            # The docs often show an instance, such as a session, without naming its class.
            if not (inspect.isclass(value := getattr(module, name)) or name in documented_words()):
                continue
            found[f"{module.__name__}:{name}"] = _documented(parameters(value))
            for member in _members(value) if inspect.isclass(value) else ():
                described = _documented(parameters(getattr(value, member, None)))
                if name in BUILT_IN_HANDLERS:
                    described = [re.sub("^POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY", each) for each in described]
                found[f"{module.__name__}:{name}.{member}"] = described
    return found


def _members(kind):
    if kind.__name__ in BUILT_IN_HANDLERS:
        return ["__init__", "open"]
    shown = {word for word in documented_words() if not word.startswith("_")} | SPECIAL
    shown |= {"__init__"} if kind.__name__ in CONSTRUCTED else set()
    own = [base for base in kind.__mro__ if base.__module__.startswith("streamproc")]
    # An error's other members are checked once, on `Error`.
    own = own[:1] if issubclass(kind, streamproc.Error) else own
    return list(dict.fromkeys(name for base in own for name in vars(base) if name in shown))


def _documented(described):
    """Without the optional parameters that the docs never name, unless one holds a later one's position."""
    kept = []
    for each in reversed(described or []):
        kind, name = each.removesuffix("=").split()
        holds_position = kind.startswith("POSITIONAL") and any(
            later.startswith("POSITIONAL") for later in kept
        )
        if holds_position or not each.endswith("=") or name in documented_words():
            kept.append(each)
    return described and kept[::-1]


def documented_flags():
    return {
        command: {flag: takes for flag, takes in flags(command).items() if flag in documented_words()}
        for command in commands()
    }


def parameters(value):
    """Each as "KIND name", with "=" after it if it is optional. None for what is not a function."""
    if not inspect.isfunction(value):
        return None
    return [
        f"{each.kind.name} {each.name}" + ("" if each.default is each.empty else "=")
        for each in inspect.signature(value).parameters.values()
    ]


def run(*argv):
    """The command's exit status and all that it printed, without the cost of a process."""
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="streamproc")
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.redirect_stderr(printed):
        try:
            status = script.load()(list(argv))
        except SystemExit as stop:
            status = stop.code
    return status, printed.getvalue()


def commands():
    return re.findall(r"^    ([\w-]+)", run("--help")[1], re.MULTILINE)


def flags(command):
    """For each flag in the command's help, what it takes: "", a placeholder, or its choices in braces."""
    return dict(re.findall(r"^  (--[\w-]+) ?(\S*)", run(command, "--help")[1], re.MULTILINE))
