"""From a job's logs to its ranks: which rank wrote each log or line, and which clue explains its end."""

from __future__ import annotations

import collections
import concurrent.futures
import dataclasses
import multiprocessing
import os
import re
import signal
from collections.abc import Iterable, Sequence

from trainprobe.analysis.diagnose.causes import choose, kind_of
from trainprobe.analysis.diagnose.exits import Exit
from trainprobe.analysis.diagnose.logs.lines import FRAMEWORK_CHATTER, last_words, line_number
from trainprobe.analysis.diagnose.logs.scan import Scan, rule_for, scan_log
from trainprobe.analysis.diagnose.rules.general import BY_CODE, EXCEPTION, EXIT_CODE
from trainprobe.analysis.diagnose.rules.rule import BETWEEN_RANKS, Kind
from trainprobe.common.redaction import Redactor
from trainprobe.errors import TrainprobeError
from trainprobe.store.job import Clue, Ending, RankState

MAX_FILES = 200_000
MAX_DEPTH = 16
_LOG_NAME = re.compile(
    r"(?i).*\.(log|txt|out|err|[oe]\d+|stdout|stderr)([._-][\d._-]+)?(\.gz)?|[^.]*(log|std(out|err))[^.]*"
)
_PLOG_NAME = re.compile(r"(?:plog|device)-(\d+)_\d+\.log")
_NCCL_LINE = re.compile(r"([\w.-]+):\d+:\d+ \[\d+\] .*NCCL WARN")
_WORTH_PROCESSES = 64 << 20
TORCHRUN_PATH = re.compile(r"(.*)/attempt_(\d+)/(\d{1,7})/std(?:out|err)\.log")
_RANK_IN_NAME = re.compile(r"(?i)(?:proc-rank-|(?:^|[_.-])(?:worker_(?:.*_)?|rank[_-]?|workerlog\.))(\d{1,7})(?!\d)")
_TASK = re.compile(r"(?:^| )(?:(\d{1,7}):|\[(?:\d+,)?(\d{1,7})\](?:<std\w+>:)?)(?: |$)")
_ROLE = re.compile(
    r"(?i)(?<![a-z])(master|chief|worker|trainer|replica|task|proc|(?:mpi)?rank)[-_.:= ]?(\d{1,7})(?!\d)"
)
_NUMBERED = re.compile(
    r"(.*?(?:^|[-_./]))(\d{1,7})(?:-[a-z0-9]{5})?((?![a-z0-9])\D*)"
)  # a pod's name may end at random
_NOT_RANKS = re.compile(
    r"(?i)(node|host|machine|server|algo|run|attempt|try|seed|epoch|fold|exp|part|log|engine)[-_.]$"
)


def is_log(name: str) -> bool:
    return bool(_LOG_NAME.fullmatch(os.path.basename(name)))


def find_files(folder: str) -> list[str]:
    """Without those of earlier attempts."""
    found: list[str] = []
    for parent, folders, names in os.walk(folder):
        attempts = sorted((name for name in folders if re.fullmatch(r"attempt_\d+", name)), key=lambda n: int(n[8:]))
        is_deep = parent[len(folder) :].count(os.sep) >= MAX_DEPTH
        skipped = (*attempts[:-1], "earlier", "msnpureport")
        folders[:] = [] if is_deep else sorted(name for name in folders if name[0] != "." and name not in skipped)
        found += [os.path.join(parent, name) for name in sorted(names)]
        if len(found) > MAX_FILES:
            raise TrainprobeError(f"{folder} holds more than {MAX_FILES:,} files; name the folder of one job's logs")
    return found


def scan_logs(paths: Sequence[str]) -> list[Scan]:
    paths = [path for path in paths if os.path.isfile(path)]
    processes = min(len(paths), os.cpu_count() or 1, 16)
    if processes < 2 or sum(map(os.path.getsize, paths)) < _WORTH_PROCESSES:
        return [_brief_scan(path) for path in paths]
    with concurrent.futures.ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(_brief_scan, paths, chunksize=max(1, min(64, len(paths) // (4 * processes)))))


def _brief_scan(path: str) -> Scan:
    """So that memory grows with the number of ranks, and not with what they logged."""
    scan = scan_log(path)
    groups = collections.defaultdict(list)
    for clue in scan.clues:
        groups[clue.rank, scan.labels.get(clue.offset), scan.was_survived(clue)].append(clue)
    is_one_process = rank_of(path) is not None
    kept = [clues if len(clues) < 16 else clues[:8] + clues[-8:] for clues in groups.values()]
    kept += [[best] for c in groups.values() if len(c) >= 16 and (best := choose(c, is_one_process=is_one_process))]
    scan.clues = sorted((clue for clues in kept for clue in clues), key=lambda clue: clue.offset)
    scan.labels = {clue.offset: scan.labels[clue.offset] for clue in scan.clues if clue.offset in scan.labels}
    return scan


def with_plog(clue: Clue | None, from_plog: Sequence[Clue]) -> Clue | None:
    """plog also holds errors that the framework recovered from, so it only fills in what the rank's log leaves open."""
    if not from_plog or (clue is not None and kind_of(clue) in (Kind.CAUSE, Kind.EXCEPTION)):
        return clue
    best = choose([clue, *from_plog] if clue else from_plog)
    return best and dataclasses.replace(best, stack=clue.stack if clue else [])


def read_ranks(scans: Sequence[Scan]) -> tuple[list[RankState], Ending | None]:
    """A state for each rank that is known, and one without a rank for each log's other lines."""
    of_file = file_ranks(scans)
    apply_task_numbers(scans, of_file)
    exits = [(scan, process, exit) for scan in scans for process, exit in scan.exits.by_process.items()]
    rank_of_process = {scan.process: of_file[scan.path] for scan in scans if scan.process}
    for _, process, exit in exits:
        exit.rank = rank_of_process[process] = rank_of_process.get(process) if exit.rank is None else exit.rank
    states: dict[int | str, RankState] = {}
    clues: dict[tuple[int | str, str], list[Clue]] = collections.defaultdict(list)

    def key_of(rank: int | None, path: str) -> int | str:
        key = path if rank is None else rank
        states.setdefault(key, RankState(rank, log=path))
        return key

    of_job: list[RankState] = []
    has_lost_a_rank = any(kind_of(c) in BETWEEN_RANKS and not s.was_survived(c) for s in scans for c in s.clues)
    for scan in sorted(scans, key=lambda scan: "stdout" in scan.path):
        plog, own = _PLOG_NAME.match(os.path.basename(scan.path)), of_file[scan.path]
        if plog and own is None:
            own = rank_of_process.get(int(plog[1]), next((c.rank for c in scan.clues if c.rank is not None), None))
        if own is not None:
            key_of(own, scan.path)
        endings = [clue for clue in scan.clues if BY_CODE[clue.code].ends_job and not scan.was_survived(clue)]
        of_job += [RankState(rank_of(scan.path), log=scan.path, clue=clue) for clue in endings]
        for clue in scan.clues:
            if BY_CODE[clue.code].ends_job or (endings and clue.offset > endings[0].offset):
                continue  # what follows the scheduler's line follows from it
            is_over = scan.was_survived(clue) and not (has_lost_a_rank and scan.was_outlived(clue))
            pile = "plog" if plog else "survived" if is_over else "log"
            clues[key_of(clue.rank if own is None else own, scan.path), pile].append(clue)
    for scan, _, exit in exits:
        _add_exit(states[key_of(exit.rank, scan.path)], exit)
    has_failed = bool(exits) or any(pile == "log" for _, pile in clues) or all(map(_is_plog, scans))
    for key, state in states.items():
        is_one_process = state.rank is not None or bool(TORCHRUN_PATH.fullmatch(state.log))
        # Other ranks may print on after one has raised, so a failed rank's last words count wherever they stand.
        may_have_raised = (state.exit_code or 0) > 0 or (state.rank is None and any(e.code > 0 for *_, e in exits))
        logged = clues[key, "log"] or (clues[key, "survived"][-4:] if may_have_raised else [])
        if state.exit_code and not any(clue.ended_script for clue in logged):  # --tee may copy stdout after stderr
            logged = [clue for clue in clues[key, "survived"] if clue.ended_script][-1:] + logged
        state.clue = with_plog(choose(logged, is_one_process=is_one_process), clues[key, "plog"] if has_failed else [])
    _name_unranked(states, exits)
    by_path = {scan.path: scan for scan in scans}
    for state in states.values():
        if state.rank is None and state.clue is not None:
            state.host = state.host or by_path[state.clue.log].labels.get(state.clue.offset, "").strip(" :|")
        if state.clue is not None and (line := _NCCL_LINE.search(state.clue.text)):
            state.host = line[1]
    return [*states.values(), *of_job], _interruption(by_path, list(states.values()))


def _interruption(scans: dict[str, Scan], states: Sequence[RankState]) -> Ending | None:
    """After one node has failed, a scheduler signals the others. That is no interruption."""
    for state in states:
        if state.clue is not None and not state.clue.was_caught and kind_of(state.clue) is not Kind.ECHO:
            exits = scans[state.clue.log].exits
            if state.clue.offset < exits.interrupt_offset if exits.interrupt else state.exit_code:
                return None
    number = max((scan.exits.interrupt for scan in scans.values()), default=0)
    return Ending("interrupted", signal=number) if number else None


def _is_plog(scan: Scan) -> bool:
    return bool(_PLOG_NAME.match(os.path.basename(scan.path)))


def _add_exit(state: RankState, exit: Exit) -> None:
    if exit.task is not None and state.watched:
        return
    state.watched, state.host = True, exit.host or state.host
    state.exit_code = None if exit.was_stopped else exit.code


def _name_unranked(states: dict[int | str, RankState], exits: Sequence[tuple[Scan, int, Exit]]) -> None:
    """A traceback has no rank before it until the process group exists. It goes to a rank that failed unexplained."""
    for key, state in list(states.items()):
        if state.rank is not None or state.clue is None or kind_of(state.clue) in (Kind.ECHO, Kind.WAITED):
            continue
        named = [states[exit.rank] for scan, _, exit in exits if scan.path == key and exit.rank is not None]
        failed = [other for other in named if other.exit_code not in (None, -signal.SIGTERM)]
        failed = failed or [other for other in states.values() if other.log == key and other.rank is not None][:1]
        unexplained = [other for other in failed if other.clue is None or kind_of(other.clue) is Kind.VAGUE]
        if unexplained and (unexplained[0].exit_code != -signal.SIGKILL or kind_of(state.clue) is Kind.CAUSE):
            owner = unexplained[0]
            stack = state.clue.stack or (owner.clue.stack if owner.clue else [])
            owner.clue = dataclasses.replace(state.clue, stack=stack)
            del states[key]


def find_clue(state: RankState, size: int, plog: str, raised: str, *, has_agent: bool) -> Clue | None:
    """The clue of a rank whose end a launcher saw.

    Args:
        state: The rank's log and exit code.
        size: The length of its log when it ended. What follows is its answer to being stopped.
        plog: Where its Ascend logs are.
        raised: The uncaught exception that it reported, or "".
        has_agent: Whether it ran the worker agent, which reports every uncaught exception.
    """
    scan = scan_log(state.log, size)
    clues = [clue for clue in scan.clues if not scan.was_survived(clue)]
    clue = choose(clues or (scan.clues[-4:] if raised else []))
    is_plain = clue is not None and clue.code == EXCEPTION.code
    if raised and (clue is None or (is_plain and FRAMEWORK_CHATTER.search(clue.text))):
        # The script printed it in its own way, or another thread wrote into the middle of it.
        code, text = (rule_for(raised) or EXCEPTION).code, raised.partition("\n")[0][:400]
        clue = Clue(code, text, state.log, clue.offset if clue else max(size - 1, 0), stack=state.stack)
    elif not raised and state.exit_code is not None and state.exit_code >= 0 and (clue is None or is_plain):
        offset, text = last_words(state.log, size)
        # The worker agent would have seen an uncaught exception. A caught one that was not the end may be harmless.
        if text and (clue is None or (has_agent and text[:80] not in clue.text)):
            clue = Clue(EXIT_CODE.code, text + (f" (it had logged {clue.text})" if clue else ""), state.log, offset)
    if state.exit_code or raised:
        clue = with_plog(clue, [clue for path in filter(is_log, find_files(plog)) for clue in scan_log(path).clues])
    if clue is not None:
        clue.text, clue.log_line = Redactor().text(clue.text), line_number(clue.log, clue.offset)
    return clue


def rank_of(path: str) -> int | None:
    if match := TORCHRUN_PATH.fullmatch(path):
        return int(match[3])
    *folders, name = path.split(os.sep)
    in_folders = (re.fullmatch(r"rank_?(\d{1,7})", folder) for folder in folders[:-5:-1])
    match = _RANK_IN_NAME.search(name) or next(filter(None, in_folders), None)
    return int(match[1]) if match else None


def file_ranks(scans: Sequence[Scan]) -> dict[str, int | None]:
    """torchrun names folders by local rank. One line with a global rank places its whole node."""
    ranks = {scan.path: rank_of(scan.path) for scan in scans}
    nodes = {scan.path: match[1] for scan in scans if (match := TORCHRUN_PATH.fullmatch(scan.path))}
    firsts = {
        nodes[scan.path]: clue.rank - (ranks[scan.path] or 0)
        for scan in scans
        if scan.path in nodes
        for clue in scan.clues
        if clue.rank is not None and clue.stack
    }
    is_one_node = len(set(nodes.values())) == 1
    for path, node in nodes.items():
        ranks[path] = (ranks[path] or 0) + firsts.get(node, 0) if node in firsts or is_one_node else None
    return ranks


def apply_task_numbers(scans: Sequence[Scan], ranks: dict[str, int | None]) -> None:
    """A task or pod is a rank, unless something shows that it ran several. Fills in the clues, exits and `ranks`."""
    unnamed = [scan for scan in scans if ranks[scan.path] is None and not TORCHRUN_PATH.fullmatch(scan.path)]
    root = os.path.commonpath([os.path.dirname(os.path.abspath(scan.path)) for scan in unnamed] or ["/"])
    names = {scan.path: os.path.relpath(scan.path, root) for scan in unnamed}
    of_file = _numbers(names.values())
    of_label = _numbers({label for scan in unnamed for label in (*scan.labels.values(), *scan.progress)})
    guesses = [
        (clue, of_label.get(scan.labels.get(clue.offset, ""), of_file.get(names[scan.path])))
        for scan in unnamed
        for clue in scan.clues
        if clue.offset in scan.labels
    ]
    has_engine = any(scan.exits.has_engine for scan in scans)
    if has_engine or any(None not in (clue.rank, guess) and clue.rank != guess for clue, guess in guesses):
        return
    for clue, guess in guesses:
        clue.rank = guess if clue.rank is None else clue.rank
    for scan in unnamed:
        scan.exits.take_tasks_for_ranks(are_labelled=bool(of_label or of_file))
        if not any(label in of_label for label in scan.labels.values()) and not scan.exits.by_process:
            ranks[scan.path] = of_file.get(names[scan.path])


def _numbers(names: Iterable[str]) -> dict[str, int]:
    """By a task's label; by a role, as in job-worker-2; or where names differ only in a number that counts from 0."""
    numbers, roles = {}, {}
    series: dict[tuple[str, str], dict[str, int]] = collections.defaultdict(dict)
    for name in names:
        if task := _TASK.search(name):
            numbers[name] = int(task[1] or task[2])
        elif found := _ROLE.findall(name):
            roles[name], numbers[name] = found[-1][0].lower(), int(found[-1][1])
        elif (match := _NUMBERED.fullmatch(name)) and not _NOT_RANKS.search(match[1]):
            series[match[1], match[3]][name] = int(match[2])
    if {"master", "chief"} & set(roles.values()) and any(roles[n] == "worker" and not numbers[n] for n in roles):
        numbers |= {name: numbers[name] + 1 for name in roles if roles[name] == "worker"}  # as Kubeflow counts
    for members in series.values():
        if len(members) > 1 and sorted(members.values()) == list(range(len(members))):
            numbers |= members
    return numbers
