"""The `trainprobe` command. Commands import their work lazily, so that --help starts at once."""

from __future__ import annotations

import argparse
import functools
import importlib
import json
import os
import sys
from typing import Any, NoReturn

from trainprobe import __version__
from trainprobe.cli.commands import completion, migrate, record
from trainprobe.common.progress import show_bars
from trainprobe.errors import SeveralErrors, TrainprobeError, notify
from trainprobe.findings import Finding

# The files of commands/, in the order of --help.
_COMMANDS = (
    "migrate config_check launch diagnose monitor watch record selfcheck precheck overflow compare profile analyze "
    "memory view train tokenize export schema"
).split()
_SPELLINGS = {"config-check": "config_check", "analyse": "analyze"}


class _Parser(argparse.ArgumentParser):
    def __init__(self, *, allow_abbrev: bool = False, **settings: Any) -> None:
        super().__init__(allow_abbrev=allow_abbrev, **settings)

    def error(self, message: str) -> NoReturn:
        raise TrainprobeError(f"{message}; see `{self.prog} --help`")


def command_line() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="trainprobe",
        description="Find where and why a training job fails or diverges. The commands are listed in the order in "
        "which you need them when you port a model.",
        epilog="`trainprobe COMMAND --help` shows the options of a command, and an example.",
        allow_abbrev=True,
    )
    parser.add_argument("--version", action="version", version=f"trainprobe {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        importlib.import_module(f"trainprobe.cli.commands.{name}").add_parser(commands)
    completion.add_parser(commands, parser)
    return parser


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    arguments, other_words = parser.parse_known_args(migrate.without_separator(record.separate_command(words)))
    if other_words and "other_words" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(other_words)}")
    arguments.other_words = other_words
    arguments.parse_nested = functools.partial(parse, parser)  # for a trainprobe command inside this one
    return arguments


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    words = [_SPELLINGS.get(word, word) for word in words[:1]] + words[1:]
    parser = command_line()
    if not words:
        parser.print_help()
        return 2
    arguments = argparse.Namespace()
    try:
        arguments = parse(parser, words)
        show_bars()
        return int(arguments.run(arguments))
    except TrainprobeError as error:
        return _fail(error.lines if isinstance(error, SeveralErrors) else [str(error)], words, arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:  # left alone it would exit with 1, which means "diverged"
        if os.environ.get("TRAINPROBE_DEBUG") or "shows_tracebacks" in arguments:
            raise
        return _fail(
            [f"internal error ({type(error).__name__}: {error}); set TRAINPROBE_DEBUG=1 to see the traceback"],
            words,
            arguments,
        )


def _fail(reasons: list[str], words: list[str], arguments: argparse.Namespace) -> int:
    messages = [" ".join(reason.splitlines()) for reason in reasons]
    for message in messages:
        notify(message)
    # After these commands' options, the word is the job's.
    if arguments.json if "json" in arguments and words[0] in ("record", "launch", "profile") else "--json" in words:
        verdict = {"verdict": "inconclusive", "origin": None} if words[0] == "compare" else {}
        print(json.dumps({**verdict, "findings": [Finding("error", "bad-input", m).to_json() for m in messages]}))
    return 2
