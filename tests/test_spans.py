import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainprobe.common.spans import covers, format_spans, parse_spans
from trainprobe.errors import TrainprobeError


@given(st.sets(st.integers(0, 40), min_size=1))
def test_what_is_printed_parses_back(numbers):
    spans = parse_spans(format_spans(numbers), "steps")
    assert {number for number in range(50) if covers(spans, number)} == numbers


@given(st.text("0123456789,- al٣²", max_size=12))
def test_any_text_parses_or_is_refused_clearly(text):
    try:
        assert all(0 <= first <= last for first, last in parse_spans(text, "steps"))
    except TrainprobeError as error:
        assert "0-2,10" in str(error)


@pytest.mark.parametrize(
    ("text", "expected"),
    [(" 0 - 1, 4,", [0, 1, 4]), ("4-", [4, 5]), ("ALL", [0, 1, 2, 3, 4, 5]), (3, [3]), (range(2), [0, 1])],
)
def test_spellings(text, expected):
    assert [number for number in range(6) if covers(parse_spans(text, "steps"), number)] == expected
