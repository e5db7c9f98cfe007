import itertools
import random

from hypothesis import given
from hypothesis import strategies as st

from trainprobe.analysis.compare.align.sequences import align


def aligned(left, right, counter=None):
    def score(i, j):
        if counter is not None:
            next(counter)
        return float(left[i] == right[j])

    return align(left, right, score)


def longest_common(left, right):
    row = [0] * (len(right) + 1)
    for item in left:
        previous, row = row, [0]
        for j, other in enumerate(right):
            row.append(previous[j] + 1 if item == other else max(previous[j + 1], row[j]))
    return row[-1]


@given(st.text("abc", max_size=30), st.text("abc", max_size=30))
def test_short_sequences_get_a_longest_common_subsequence(left, right):
    pairs = aligned(left, right)
    assert all(left[i] == right[j] for i, j in pairs)
    assert all(a[0] < b[0] and a[1] < b[1] for a, b in itertools.pairwise(pairs))
    assert len(pairs) == longest_common(left, right)


@given(st.integers(0, 10**6), st.sampled_from([3, 50, 5000]))
def test_insertions_shift_nothing(seed, alphabet):
    generator = random.Random(seed)
    left = [generator.randrange(alphabet) for _ in range(400)]
    right = [item for kept in left for item in [*(["log"] * (generator.random() < 0.1)), kept]]
    assert len(aligned(left, right)) == len(left)


def test_work_stays_linear_when_nothing_anchors():
    def work(size):
        generator, counter = random.Random(0), itertools.count()
        aligned(*([generator.randrange(2) for _ in range(size)] for _ in range(2)), counter)
        return next(counter)

    assert work(4000) < 6 * work(1000)
