"""The clue of a rank whose end a launcher saw."""

from __future__ import annotations

from trainprobe.analysis.diagnose.causes import choose
from trainprobe.analysis.diagnose.logs.lines import FRAMEWORK_CHATTER, last_words, line_number
from trainprobe.analysis.diagnose.logs.plain_logs import find_files, is_log, with_plog
from trainprobe.analysis.diagnose.logs.scan import rule_for, scan_log
from trainprobe.analysis.diagnose.rules.general import EXCEPTION, EXIT_CODE
from trainprobe.common.redaction import Redactor
from trainprobe.store.job import Clue, RankState


def find_clue(state: RankState, size: int, plog: str, raised: str, *, has_agent: bool) -> Clue | None:
    """From the first `size` bytes of its log: what follows is its answer to being stopped."""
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
