"""`streamproc replay`."""

import argparse
import bdb
import faulthandler
import inspect
import pdb
import sys
import traceback
from collections import Counter
from pathlib import Path

import streamproc
from streamproc._cli.connection import pairs
from streamproc._engine.devices import parse_devices
from streamproc._protocol import codec, export
from streamproc._text import escaped, one_line
from streamproc._worker.chain import Chain
from streamproc._worker.faults import HANDLER_FAULTS, locate
from streamproc.errors import Error, SetupError
from streamproc.handler import Handler
from streamproc.testing import _export_file
from streamproc.testing._compare import brief
from streamproc.testing._replay import Replayer, Rerun

HELP = "run an exported stream again in this process, and show the first outcome that differs"
_STDERR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="from `streamproc export`; its pickles can run any code")
    add(
        "handler", metavar="HANDLER", help="tracking, speech, name=package.module:Class or name=file.py:Class"
    )
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting, in place of the server's")
    add("--device", default="auto", help="auto, cpu or cuda:N")
    add("--pdb", action="store_true", help="open the debugger at the first failure, or at Ctrl-C")
    add("--break-at", type=int, metavar="SEQ", help="open the debugger as `process` gets this frame")
    add("--start", type=int, metavar="SEQ", help="begin at the server's last snapshot before this frame")
    add("--reopen", action="store_true", help="call `open`, in place of restoring the snapshot after it")
    add(
        "--tolerance",
        type=float,
        default=1e-4,
        help="for floats, relative plus absolute (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    file = _export_file.read(args.file)
    settings = {
        key.removeprefix(f"{file.handler}."): value for key, value in pairs("--set", args.set).items()
    }
    runnable = {frame.seq for segment in file.segments for frame in segment.frames if not frame.left_out}
    if args.break_at is not None and args.break_at not in runnable:
        raise SetupError(f"there is no frame {args.break_at} to run: {_export_file.summary(file)}")
    _say(_export_file.summary(file))
    if len(versions := dict.fromkeys(each.version for each in file.segments if each.frames)) > 1:
        _say(f"the server answered these with several versions of the handler: {', '.join(versions)}")
    if missing := [name for name in file.withheld_settings if name not in settings]:
        _say(f"the export leaves out settings that look secret; give them with --set: {', '.join(missing)}")
    try:
        replayer = Replayer(file, args.handler, settings, parse_devices(args.device)[0])
    except Error:
        raise
    except HANDLER_FAULTS as error:
        raise SetupError(f"the handler cannot start: {locate(error)}") from None

    first_unanswered = next(
        (frame for each in file.segments for frame in each.frames if frame.unanswered), None
    )

    def before(frame: export.ExportedFrame) -> None:
        if frame.fault is not None and frame.fault.code == "worker_crashed":
            _say(f"frame {frame.seq} may end or hang this process, since on the server {frame.fault.message}")
        elif frame is first_unanswered:
            _say(f"frame {frame.seq} had no outcome yet; if it hangs here, Ctrl-C shows where")
        if frame.seq == args.break_at:
            _break_in_process(replayer.handler)

    faulthandler.enable(_STDERR)
    report = _Report(args.tolerance, args.pdb)
    try:
        for step in replayer.run(args.start, args.reopen, before):
            if isinstance(step.error, bdb.BdbQuit):
                return 1
            report.add(step)
    except bdb.BdbQuit:
        return 1
    except KeyboardInterrupt as error:
        _show(error, args.pdb)
        raise
    return report.finish()


class _Report:
    """Prints the first result that differs, and each kind of failure once."""

    def __init__(self, tolerance: float, debug: bool) -> None:
        self._tolerance, self._debug = tolerance, debug
        self._counts: Counter[str] = Counter()
        self._places: set[str] = set()

    def add(self, step: Rerun) -> None:
        was = step.recorded_fault
        if step.is_broken and step.fault is not None:
            self._counts["failed"] += 1
            if (place := _place(step)) not in self._places:
                self._places.add(place)
                _say(f"{step.name} fails{_against_server(step)}: {step.fault.message}")
                if step.error is not None:
                    _show(step.error, self._debug and self._counts["failed"] == 1)
        elif was is not None and (step.fault is None or step.fault.code != was.code):
            result = "" if step.result is None else f", and gives {brief(codec.decode(step.result))}"
            now = f"is now refused ({step.fault.message})" if step.fault else f"now works{result}"
            self._say_first(
                "no longer failed", f"{step.name} differs: it {now}; on the server: {was.message}"
            )
        elif step.fault is not None:
            self._say_first("refused", f"{step.name} is refused{_against_server(step)}: {step.fault.message}")
        elif found := step.difference(self._tolerance):
            self._say_first("differed", f"{step.name} differs: its {found} as on the server")
        elif step.recorded_result is not None:
            self._counts["gave the server's result"] += 1
        elif step.result is not None:
            self._counts["ran, with no result of the server's to compare"] += 1

    def _say_first(self, kind: str, text: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] == 1:
            _say(text)

    def finish(self) -> int:
        _say(", ".join(f"{count} {what}" for what, count in self._counts.items()) or "the state was restored")
        return int(bool(self._counts["failed"] or self._counts["differed"]))


def _against_server(step: Rerun) -> str:
    if step.recorded_fault is None:
        return "" if step.recorded_result is None else ", unlike on the server"
    if step.recorded_fault == step.fault:
        return ", as on the server"
    return f" (on the server: {step.recorded_fault.message})"


def _place(step: Rerun) -> str:
    frames = traceback.extract_tb(step.error.__traceback__) if step.error else []
    return f"{type(step.error)} {frames[-1].filename} {frames[-1].lineno}" if frames else str(step.fault)


def _say(text: str) -> None:
    print(one_line(text), flush=True)


def _show(error: BaseException, debug: bool) -> None:
    """The traceback, without the worker's own frames."""
    shown, own = traceback.TracebackException.from_exception(error), Path(streamproc.__file__).parent
    shown.stack[:] = [
        each for each in shown.stack if not Path(each.filename).is_relative_to(own)
    ] or shown.stack
    print(*map(escaped, "".join(shown.format()).splitlines()), sep="\n", flush=True)
    if debug:
        pdb.post_mortem(error.__traceback__)


def _break_in_process(handler: Handler) -> None:
    """Stop at the next call of `process`, which of a chain is the first stage's."""
    first = next(iter(handler.stages.values())) if isinstance(handler, Chain) else handler
    code = inspect.unwrap(first.process).__code__
    debugger = pdb.Pdb()
    debugger.reset()
    debugger.set_break(code.co_filename, code.co_firstlineno, temporary=True, funcname=code.co_name)
    debugger.botframe = sys._getframe()
    debugger.set_continue()
    sys.settrace(debugger.trace_dispatch)
