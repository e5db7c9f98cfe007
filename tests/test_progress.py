"""The bar of long work."""

import sys

import pytest

from trainprobe.common import progress


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_the_outermost_bar_is_drawn_and_only_on_a_terminal(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    for name in ("_QUIET_SECONDS", "_REDRAW_SECONDS", "_free_for"):
        monkeypatch.setattr(progress, name, -1)
    progress.show_bars()
    pairs = [(rank, step) for rank in progress.tracked("ab", "ranks") for step in progress.tracked("xy", "steps")]
    said = capsys.readouterr().err
    assert len(pairs) == 4 and "steps" not in said
    assert ("1 of 2 ranks" in said and said.endswith("\r\x1b[K")) if is_terminal else not said
