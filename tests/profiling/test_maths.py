import decimal

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainprobe.analysis.profile.readers.chrome import nanoseconds
from trainprobe.analysis.profile.trace.intervals import Intervals, enclosing, match, nearest, outermost

pairs = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 15)), max_size=14)


def intervals(listed):
    starts, lengths = np.array(listed, np.int64).reshape(-1, 2).T
    return Intervals.covering(starts, starts + lengths)


def moments(found):
    return [moment for start, end in zip(found.starts, found.ends, strict=True) for moment in range(start, end)]


@given(pairs, pairs, st.integers(-5, 80), st.integers(0, 40))
def test_intervals_behave_like_sets(first, second, start, length):
    a, b = ({start + offset for start, length in listed for offset in range(length)} for listed in (first, second))
    x, y = intervals(first), intervals(second)
    assert [moments(x | y), moments(x & y), moments(x - y)] == [sorted(a | b), sorted(a & b), sorted(a - b)]
    assert x.within(np.array([start]), np.array([start + length]))[0] == len(a & set(range(start, start + length)))
    assert (x.holding(np.array([start]))[0] >= 0) == (start in a)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 30), st.integers(0, 20)), max_size=25), st.data())
def test_nesting_equals_a_plain_search(events, data):
    order = sorted(range(len(events)), key=lambda row: (events[row][0], events[row][1], -events[row][2]))
    expected = [-1] * len(events)
    for place, row in enumerate(order):
        still_open = [
            r for r in order[:place] if events[r][0] == events[row][0] and sum(events[r][1:]) > events[row][1]
        ]
        expected[row] = still_open[-1] if still_open else -1
    parent = enclosing(*np.array(events, np.int64).reshape(-1, 3).T)
    assert parent.tolist() == expected

    chosen = [row for row in range(len(events)) if data.draw(st.booleans())]

    def chain(row):
        return [] if row < 0 else [row] * (row in chosen) + chain(expected[row])

    rows = np.array(chosen, np.int64)
    assert nearest(parent, rows).tolist() == [[*chain(row), -1][0] for row in range(len(events))]
    assert outermost(parent, rows).tolist() == [[-1, *chain(row)][-1] for row in range(len(events))]


@given(st.lists(st.integers(-1, 6)), st.lists(st.integers(-1, 8)))
def test_a_key_finds_the_last_row_that_has_it(keys, wanted):
    last = {key: row for row, key in enumerate(keys) if key >= 0}
    found = match(np.array(keys, np.int64), np.arange(len(keys)), np.array(wanted, np.int64))
    assert found.tolist() == [last.get(key, -1) for key in wanted]


@given(st.lists(st.integers(0, 4 * 10**18), min_size=1, max_size=6), st.sampled_from([0, 1, 3, 3, 5]), st.booleans())
def test_timestamps_are_exact(times, digits, is_quoted):
    written = [decimal.Decimal(time).scaleb(-3).quantize(decimal.Decimal(1).scaleb(-digits)) for time in times]
    stamps = [(f'"{time}"' if is_quoted else str(time)).encode() for time in written]
    assert nanoseconds(stamps).tolist() == [int(time * 1000) for time in written]


def test_what_is_no_time_is_marked():
    odd = [b"", b"null", b"-5", b"1e999", b'"NaN"', b"[1,2]", b"99999999999999999999999", b"1.5e3"]
    assert nanoseconds(odd).tolist() == [-1] * 7 + [1_500_000]
    assert [nanoseconds([stamp])[0] for stamp in odd] == [-1] * 7 + [1_500_000]
