"""The `trajstore` command: its arguments, errors and exit codes."""

import inspect
import json
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from trajstore._app import cli_commands
from trajstore._app.cli_report import Report
from trajstore._convert.detect import FORMATS
from trajstore._display import shell_advice, truncate
from trajstore._format import compiled
from trajstore._read.source import DISK_CACHE_BYTES
from trajstore.errors import ArgumentError, CorruptionError, Error

DAMAGED, BAD_USAGE, FAILED, INTERRUPTED = 1, 2, 3, 130

_FILL = {
    "action": "append",
    "default": [],
    "metavar": "[COLUMN=]RULE",
    "help": "for absent values: previous, next or zeros, or several in turn, as previous,zeros; "
    "give it once for each column",
}
_RENAME = {
    "nargs": "+",
    "action": "extend",
    "default": [],
    "metavar": "OLD=NEW",
    "help": "give these columns or paths other names",
}


def main(arguments: Sequence[str] | None = None) -> int:
    args = _build_parser().parse_args(arguments)
    try:
        with shell_advice():
            report: Report = args.run(args)
        text = report.json() if args.json else report.text()
        encoding = sys.stdout.encoding
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # The reader has gone, as after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return _print_error("interrupted", INTERRUPTED)
    except CorruptionError as error:
        return _print_error(error, DAMAGED)
    except ArgumentError as error:
        return _print_error(error, BAD_USAGE)
    except Exception as error:
        return _print_error(error if isinstance(error, Error) else repr(error), FAILED)
    return 0 if report.is_sound else DAMAGED


def _print_error(message: object, code: int) -> int:
    """Print a one-line error, and return the exit code `code`."""
    print(f"trajstore: {truncate(message, 4000)}", file=sys.stderr)
    return code


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_print_error(f"{message}. See `{self.prog} --help`", BAD_USAGE))


def _build_parser() -> ArgumentParser:
    parser = _Parser(
        "trajstore",
        description="Look into, convert, edit and maintain stores of episodes.",
        epilog="Exit codes: 0 done, 1 damage, 2 bad usage, 3 another failure, 130 interrupted.",
    )
    parser.add_argument(
        "--version", action="version", version=_version(), help="print it, and the gather in use"
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        run: Callable[[Namespace], Report], *paths: str, columns: bool = False, writes: bool = False
    ) -> Any:
        """Add the subcommand that calls `run`, and return its `add_argument`."""
        name = run.__name__.rstrip("_").replace("_", "-")
        summary, _, details = (inspect.getdoc(run) or "").partition("\n\n")
        subparser = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=details,
            formatter_class=RawDescriptionHelpFormatter,
        )
        subparser.set_defaults(run=run, at=None)
        for path in paths:
            nargs = "+" if path == "stores" else None
            subparser.add_argument(path, nargs=nargs, metavar=path.upper().removesuffix("S"))
        has_store = "store" in paths or "stores" in paths
        if columns:
            subparser.add_argument(
                "--columns", nargs="+", action="extend", metavar="COLUMN", help="only these paths"
            )
        subparser.add_argument("--json", action="store_true", help="print JSON; NaN becomes null")
        subparser.add_argument(
            "--storage-options", type=_parse_json, metavar="JSON", help="fsspec's, for a URL"
        )
        if has_store:
            subparser.add_argument(
                "--trusted", action="store_true", help="allow pickles and any codec"
            )
        if has_store and not writes:
            subparser.add_argument("--at", metavar="VERSION", help="a tag, or a commit's number")
        return subparser.add_argument

    command(cli_commands.info, "store")
    command(cli_commands.episodes, "store")
    command(cli_commands.stats, "store", columns=True)

    option = command(cli_commands.show, "store", columns=True)
    option("episode", type=int, nargs="?", metavar="EPISODE", help="an id")
    option("-o", "--output", metavar="FILE", help="a .png, .svg or .pdf; for an episode also .mp4")
    option("--fps", type=float, help="of a video: by default the episode's or store's `fps`, or 30")

    option = command(cli_commands.view, "store")
    option("--edit", action="store_true", help="let the page change the store")
    option("--host", default="127.0.0.1", help="the address to listen on; 127.0.0.1 by default")
    option("--port", type=int, default=0, help="by default, any that is free")

    command(cli_commands.verify, "store")

    option = command(cli_commands.import_, "source", columns=True)
    # With nargs="?", argparse would not find a DEST that follows an option.
    option("dest", metavar="DEST", help="the new store; not needed with --dry-run").required = False
    option("--dry-run", action="store_true", help="print the plan, and write nothing")
    option("--format", choices=FORMATS, metavar="FORMAT", help=f"one of {', '.join(FORMATS)}")
    option("--split", help="an RLDS or LeRobot split, or a robomimic mask")
    option("--max-episodes", type=int, metavar="N", help="import only the first N")
    option(
        "--missing",
        choices=["error", "skip", "fill"],
        default="error",
        help="for absent or damaged files, and episodes that do not fit",
    )
    option(
        "--ends",
        nargs="+",
        type=_int_or_text,
        metavar="END",
        help="flags, lengths, split points or a step limit that end episodes; or `none`",
    )
    option(
        "--episode-by",
        type=_int_or_text,
        metavar="BY",
        help="a column; the number of environments that alternate; axis0 or axis1; or group",
    )
    option(
        "--clock",
        type=_rate_or_text,
        metavar="TOPIC|HZ",
        help="what gives a bag's steps; by default its busiest camera",
    )
    option(
        "--signals",
        nargs="+",
        action="extend",
        type=_parse_age_limit,
        default=[],
        metavar="TOPIC=SECONDS",
        help="how long a bag's latest sample is read; `none` holds it for good",
    )
    option(
        "--optional", nargs="+", action="extend", metavar="COLUMN", help="some episodes lack these"
    )
    option("--exclude", nargs="+", action="extend", default=[], metavar="COLUMN", help="not these")
    option("--rename", type=_parse_rename, **_RENAME)
    option("--jpeg", nargs="+", default=[], metavar="COLUMN", help="store these as JPEG")
    option("--quality", type=int, help="for --jpeg; 90 by default")
    option("--png", nargs="+", default=[], metavar="COLUMN", help="store these as PNG")
    option("--video", nargs="+", default=[], metavar="COLUMN", help="encode these (again) as video")
    option("--codec", choices=["h264", "av1"], help="for --video; h264 by default")
    option("--crf", type=int, help="for --video; 23 by default, and lower is better")
    option("--keyframe-interval", type=int, metavar="N", help="for --video; 8 by default")
    option("--workers", type=int, default=1, metavar="N", help="processes")

    option = command(cli_commands.export, "store", "dest", columns=True)
    option("--format", choices=cli_commands.EXPORTS, help="by default, as DEST ends")
    option("--fps", type=float, help="for lerobot; by default, the metadata's")
    option("--version", help="for lerobot: 3.0 by default, or 2.1 for openpi and GR00T")
    option("--fill", **_FILL)

    option = command(cli_commands.link, "stores", "dest", columns=True)
    option("--weights", type=float, nargs="+", metavar="W", help="each store's share of the frames")
    option("--pad", action="store_true", help="give zeros for what some stores lack")
    option("--rename", type=_parse_rename, **_RENAME)
    option("--fps", type=float, help="by default, the metadata's")
    option("--fill", **_FILL)
    option("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help="resize every camera")
    option("--disk-cache", metavar="FOLDER", help="as for trajstore.open")
    option("--disk-cache-bytes", type=int, default=DISK_CACHE_BYTES, metavar="N", help="its size")

    option = command(cli_commands.copy, "store", "dest", columns=True)
    option("--skip-damaged", action="store_true", help="leave out the episodes that verify names")

    option = command(cli_commands.set_attrs, "store", "file", writes=True)
    option("--text", nargs="+", action="extend", default=[], metavar="COLUMN", help="keep as text")
    option("--decimal", choices=[".", ","], metavar="MARK", help="a point or a comma")
    option("--encoding", help="of a file that is not UTF-8, such as cp1252")

    option = command(cli_commands.set_task, "store", writes=True)
    option("task", metavar="TEXT", help="the task of each of their steps")
    option("ids", type=int, nargs="+", metavar="EPISODE", help="an id")

    option = command(cli_commands.delete, "store", writes=True)
    option("ids", type=int, nargs="+", metavar="EPISODE", help="an id")

    option = command(cli_commands.tag, "store", writes=True)
    option("name", nargs="?", metavar="NAME", help="the tag to make")
    option("--remove", metavar="NAME", help="remove this tag, and free what only it holds")

    command(cli_commands.history, "store")

    option = command(cli_commands.restore, "store", writes=True)
    option("version", metavar="VERSION", help="a tag, or a commit's number")

    command(cli_commands.compact, "store", writes=True)
    command(cli_commands.vacuum, "store", writes=True)
    return parser


def _version() -> str:
    gather = "compiled" if compiled.IN_USE else "Python"
    return f"{version('trajstore')} ({gather} gather)"


def _int_or_text(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _parse_age_limit(text: str) -> tuple[str, float | None]:
    topic, _, seconds = text.rpartition("=")
    limit = _rate_or_text(seconds.lower())
    if not topic or (isinstance(limit, str) and limit != "none"):
        raise ArgumentTypeError(f"expected TOPIC=SECONDS or TOPIC=none, not {text!r}")
    return topic, None if isinstance(limit, str) else limit


def _rate_or_text(text: str) -> float | str:
    return float(text) if text.replace(".", "", 1).isdecimal() else text


def _parse_rename(text: str) -> tuple[str, str]:
    old, _, new = text.rpartition("=")
    if not old or not new:
        raise ArgumentTypeError(f"expected OLD=NEW, not {text!r}")
    return old, new


def _parse_json(text: str) -> Any:
    """Parse JSON that may hold secrets. For a `ValueError`, argparse would print the text."""
    try:
        return json.loads(text)
    except ValueError as error:
        raise ArgumentTypeError(f"it is not JSON: {error}") from None
