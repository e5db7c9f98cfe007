"""Finding where sequences of collectives part, and the ring that holds them."""

import dataclasses

from hypothesis import given
from hypothesis import strategies as st

from trainprobe.analysis.diagnose.hangs import find_parting
from trainprobe.store.job import Collective
from trainprobe.store.ring import SECTIONS, Ring, entry_of, read_ring


def history(calls, members, group="0"):
    return [
        Collective(group, members, number, "all_reduce", [size], "float32", step, "train.py", line)
        for number, (step, line, size) in enumerate(calls, 1)
    ]


@st.composite
def jobs(draw):
    ranks, sizes = draw(st.integers(2, 9)), draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    calls = [(step, line, size) for step in range(8) for line, size in enumerate(sizes)]
    return ranks, draw(st.integers(0, ranks - 1)), calls, draw(st.integers(2 * len(sizes), 5 * len(sizes)))


def parting_of(ranks, culprit, usual, own):
    histories = {rank: history(own if rank == culprit else usual, f"0-{ranks - 1}") for rank in range(ranks)}
    return find_parting(histories, set(histories), set())


@given(jobs())
def test_ranks_in_step_do_not_part(job):
    ranks, culprit, calls, _ = job
    assert parting_of(ranks, culprit, calls, calls) is None


@given(jobs())
def test_a_rank_that_stops_is_absent_from_the_next(job):
    ranks, culprit, calls, place = job
    parting = parting_of(ranks, culprit, calls[: place + 1], calls[:place])
    assert (parting.kind, parting.culprits, parting.expected.number) == ("absent", [culprit], place + 1)


@given(jobs())
def test_another_size_is_blamed_on_its_rank_even_among_two(job):
    ranks, culprit, calls, place = job
    parting = parting_of(ranks, culprit, calls[: place + 1], [*calls[:place], (*calls[place][:2], 99)])
    assert (parting.kind, parting.culprits, parting.found.shape) == ("mismatch", [culprit], [99])


@given(jobs())
def test_a_skip_is_placed_where_it_happened_and_not_where_it_showed(job):
    ranks, culprit, calls, place = job
    own = calls[:place] + calls[place + 1 :]
    end = next((n + 1 for n in range(len(own)) if own[n][2] != calls[n][2]), len(calls))
    parting = parting_of(ranks, culprit, calls[:end], own[:end])
    assert (parting.culprits, parting.expected.number) == ([culprit], place + 1)


def test_a_rank_that_waits_in_another_group_is_not_blamed():
    call = [(0, 1, 4)]
    histories = {0: history(call, "0-1", "a"), 1: history(call, "1-2", "b"), 2: []}
    assert find_parting(histories, {0, 1, 2}, set()).culprits == [2]
    crossed = {0: history(call, "0-1", "a"), 1: [dataclasses.replace(history(call, "0-1", "b")[0], line=2)]}
    parting = find_parting(crossed, {0, 1}, {0, 1})
    assert (parting.kind, parting.expected.line, parting.found.line) == ("deadlock", 1, 2)


@given(count=st.integers(0, 1200), text=st.text(st.characters(exclude_characters="\t\0", codec="utf-8"), max_size=50))
def test_the_ring_keeps_the_last_entries_in_order(tmp_path_factory, count, text):
    path = str(tmp_path_factory.mktemp("ring") / "ring")
    ring = Ring(path)
    write = ring.writer("operators")
    ring.writer("losses")(0, b"kept")
    for number in range(count):
        write(0, entry_of(number, text))
    found = {section: [fields for *_, fields in entries] for section, entries in read_ring(path).items()}
    assert found["operators"] == [[str(number), text] for number in range(count)][-SECTIONS["operators"] :]
    assert found["losses"] == [["kept"]] and not found["collectives"]


def test_an_entry_that_a_kill_tore_is_dropped(tmp_path):
    write = Ring(str(tmp_path / "ring")).writer("operators")
    write(0, b"whole")
    write(0, b"torn")
    data = (tmp_path / "ring").read_bytes()
    start = data.index(b"torn") + 2
    (tmp_path / "ring").write_bytes(data[:start] + bytes(len(data) - start))
    assert [fields for *_, fields in read_ring(str(tmp_path / "ring"))["operators"]] == [["whole"]]
