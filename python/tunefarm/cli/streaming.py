"""What the studies' commands share: their options, --events and --watch."""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import typer

from tunefarm.cli.options import JsonOption, emit_json, say, warn
from tunefarm.cli.placement import Placement
from tunefarm.records.naming import time_text
from tunefarm.support.errors import InputError, TunefarmError

EVENTS_VERSION = 1
_POLL_SECONDS = 0.1
_SOURCE_SUFFIXES = (".py", ".c", ".cc", ".cpp", ".cu", ".cl", ".h", ".hpp", ".cuh")


Listener = Callable[[dict[str, Any]], None]
_Result = TypeVar("_Result")


class _Stale(BaseException):
    """A watched file has changed. It unwinds a study as Ctrl-C does."""


class _ReaderGone(BaseException):
    pass


def check_output(output: Path | None, inputs: Sequence[Path | None], force: bool) -> None:
    """Refuses, before any work is spent, a file that would replace an input or the log, made or not."""
    from tunefarm.records.output import refuse_overwriting

    if output is None:
        return
    given = [path for path in inputs if path is not None]
    if str(output) == "-" or output.resolve() in [path.resolve() for path in given]:
        raise InputError(f"The output {output} is already in use by this command. Name another file.")
    refuse_overwriting(output, given, force)


@dataclass(frozen=True)
class StudyOptions:
    """The options that compare, suite and scale share."""

    placement: Placement
    events: Annotated[bool, typer.Option("--events", help="Print results as they come, as JSON Lines.")] = (
        False
    )
    watch: Annotated[bool, typer.Option("--watch", help="Run again whenever a source file is saved.")] = False
    as_json: JsonOption = False

    def run(
        self,
        study: Callable[..., _Result],
        as_text: Callable[[_Result], str],
        files: Callable[[], Sequence[Path]],
        passed: Callable[[_Result], bool] = lambda _: True,
    ) -> None:
        """Runs and prints `study`: once, or with --watch after each save of `files` or a source beside them.

        `study` is given `on_event`, and `cores` or `runner`.
        """
        if self.as_json and self.events:
            raise InputError("--json prints one object and --events a stream. Give one of them.")
        listener = _print_event if self.events else _print_progress

        def once() -> bool:
            result = study(on_event=listener, **where)
            if self.events:
                listener({"event": "result", **msgspec.to_builtins(result)})
            else:
                emit_json(result) if self.as_json else say(as_text(result))
            return passed(result)

        try:
            with contextlib.ExitStack() as stack:
                where: dict[str, Any] = {"cores": self.placement.core_list}
                if self.placement.tracker or self.placement.farm_key:
                    where = {"runner": stack.enter_context(self.placement.open_runner({}))}
                if self.watch:
                    _watch(once, files, listener)
                with _reporting(listener if self.events else None), _interruptible(lambda: False):
                    succeeded = once()
        except _ReaderGone:
            raise BrokenPipeError from None
        if not succeeded:
            raise typer.Exit(1)


def _watch(once: Callable[[], bool], files: Callable[[], Sequence[Path]], listener: Listener) -> None:
    while True:
        is_stale, finished = _watcher(files()), False
        try:
            with _interruptible(is_stale):
                with contextlib.suppress(TunefarmError), _reporting(listener):
                    once()
                finished = True
                listener({"event": "waiting"})
                while True:
                    time.sleep(_POLL_SECONDS)
        except _Stale:
            if not finished:
                listener({"event": "cancelled"})


def _watcher(named: Sequence[Path]) -> Callable[[], bool]:
    """A function that tells whether one of these files, or a source beside them, has been saved."""
    import watchfiles

    paths = {form for path in named for form in (path.parent.resolve() / path.name, path.resolve())}
    if not any(map(os.path.exists, paths)):
        raise InputError(f"--watch needs a file to watch, and there is none at {named[0]}.")

    def matters(_: object, name: str) -> bool:
        return (path := Path(name)) in paths or (path.suffix in _SOURCE_SUFFIXES and path.name[0] != ".")

    folders = {path.parent for path in paths if path.parent.is_dir()}
    saves = watchfiles.watch(
        *folders, watch_filter=matters, recursive=False, rust_timeout=1, yield_on_timeout=True
    )
    next(saves)  # It starts watching when it is first asked.
    return lambda: bool(next(saves))


@contextlib.contextmanager
def _reporting(listener: Listener | None) -> Iterator[None]:
    try:
        yield
    except TunefarmError as error:
        if listener:
            listener({"event": "error", "message": str(error)})
        raise


@contextlib.contextmanager
def _interruptible(is_stale: Callable[[], bool]) -> Iterator[None]:
    """Raises in the block, at most once, when standard output's reader has gone or `is_stale` turns true."""
    reasons: list[type[BaseException]] = []
    over, main = threading.Event(), threading.get_ident()
    output = select.poll()
    with contextlib.suppress(OSError, ValueError):  # Standard output need not be a file.
        output.register(sys.stdout.fileno(), 0)

    def look() -> None:
        while not over.wait(_POLL_SECONDS):
            gone = bool(output.poll(0))
            if gone or is_stale():
                reasons.append(_ReaderGone if gone else _Stale)
                signal.pthread_kill(main, signal.SIGUSR1)
                return

    def interrupt(*_: object) -> None:
        if reasons and not over.is_set():
            raise reasons.pop()

    previous = signal.signal(signal.SIGUSR1, interrupt)
    watcher = threading.Thread(target=look, daemon=True)
    try:
        watcher.start()
        yield
    finally:
        over.set()
        watcher.join()
        signal.signal(signal.SIGUSR1, previous)


def _print_event(event: dict[str, Any]) -> None:
    emit_json({"version": EVENTS_VERSION, **event})


def _print_progress(event: dict[str, Any]) -> None:
    match event["event"]:
        case "pair":
            warn(f"pair {event['pair']}: B/A {event['ratio']:.3f}")
        case "case" | "point":
            outcome = time_text(event["seconds"]) if event["seconds"] else event["status"]
            warn(f"{event.get('case') or event['size']}: {outcome}")
        case "error" | "warning":
            warn(f"{event['event']}: {event['message']}")
        case "cancelled":
            warn("A file changed. Starting again.")
        case "waiting":
            warn("Waiting for a file to be saved. Ctrl-C ends.")
