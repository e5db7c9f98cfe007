"""trainprobe view"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from trainprobe.analysis.compare.thresholds import DEFAULT_TOLERANCE
from trainprobe.cli import options
from trainprobe.cli.overhead import cut_overhead
from trainprobe.errors import TrainprobeError, notify, os_errors

if TYPE_CHECKING:
    from trainprobe.viewer.server import Server
    from trainprobe.viewer.site import Site

_PORT = "8470"
_PATIENCE_SECONDS = 1.0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "view",
        help="see runs, profiles and logs in the browser",
        description="Show one or two paths in the browser, starting at the most severe finding. A path is a run, a "
        "profile, a memory snapshot, a configuration pack, or a folder of logs. If you give two, the first is the "
        "benchmark.",
        epilog="example: trainprobe view runs/gpu runs/npu",
    )
    parser.add_argument("paths", metavar="RUN", nargs="+", help="one path, or the benchmark and then the target")
    parser.add_argument("--html", metavar="FILE", help="write one self-contained page, and start no server")
    parser.add_argument(
        "--serve",
        metavar="[HOST:]PORT",
        help=f"the address to listen on (default: 127.0.0.1:{_PORT}, or a free port); other hosts need a token",
    )
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--mapping", metavar="FILE", help="the same as for `trainprobe compare`")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=DEFAULT_TOLERANCE,
        metavar="ERROR",
        help="the same as for `trainprobe compare`",
    )
    parser.add_argument("--by-token", action="store_true", help="the same as for `trainprobe compare`")
    options.add_json(parser)
    parser.set_defaults(run=run, other_words=[])


def run(arguments: argparse.Namespace) -> int:
    cut_overhead()
    from trainprobe.viewer.site import Site

    # argparse leaves a second RUN over when an option stands before it.
    if unknown := [word for word in arguments.other_words if word.startswith("-")]:
        raise TrainprobeError(f"unrecognized arguments: {' '.join(unknown)}; see `trainprobe view --help`")
    if len(paths := [*arguments.paths, *arguments.other_words]) > 2:
        raise TrainprobeError(f"{len(paths)} paths were given; name one, or the benchmark and the target")
    if arguments.html is not None and arguments.serve is not None:
        raise TrainprobeError("`--html` writes a file and starts no server; leave `--serve` out")
    site = Site(paths, mapping=arguments.mapping, tolerance=arguments.tolerance, by_token=arguments.by_token)
    if arguments.html is not None:
        _write(site, arguments.html)
        if arguments.json:
            options.print_json(written=[arguments.html])
        return 0
    with _listen(site, arguments.serve) as server:
        _read(site)
        if arguments.json:
            options.print_json(url=server.link)
        else:
            print(server.link, flush=True)
        notify(
            "serving; press Ctrl-C to stop" if server.is_local else "serving unencrypted to anyone who has that token"
        )
        if not arguments.no_browser:
            _open_browser(server)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()
    return 0


def _read(site: Site) -> None:
    """Before anything is served or written, so that bad input ends the command."""
    slow = threading.Timer(
        _PATIENCE_SECONDS, notify, ["reading the files; the result is cached, so the next start is faster"]
    )
    slow.start()
    try:
        if failure := site.ask("overview")["failure"]:
            raise TrainprobeError(failure)
    finally:
        slow.cancel()


def _write(site: Site, path: str) -> None:
    from trainprobe.store.folder import open_folder
    from trainprobe.viewer.report import report

    folder, name = os.path.split(path)
    if not name or os.path.isdir(path):
        raise TrainprobeError(f"--html {path!r} is not a file name; give one such as report.html")
    _read(site)
    with os_errors(f"cannot write {path}", "choose another --html"):
        open_folder(folder or ".").write(name, report(site))
    notify(f"wrote {path}")


def _listen(site: Site, address: str | None) -> Server:
    from trainprobe.viewer.server import Server

    if address is None:
        with contextlib.suppress(TrainprobeError):
            return Server(_PORT, site)
    return Server("0" if address is None else address, site)


def _open_browser(server: Server) -> None:
    """Without a screen, Python would start a text browser in this terminal."""
    if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}:
        import webbrowser

        threading.Thread(target=webbrowser.open, args=(server.link,), daemon=True).start()
    elif server.is_local and "SSH_CONNECTION" in os.environ:
        port = server.server_address[1]
        notify(f"to reach it from your own machine: ssh -L {port}:127.0.0.1:{port} HOST")
