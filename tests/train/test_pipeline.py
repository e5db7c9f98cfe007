"""The pipeline schedules that the MindSpore back end follows."""

import itertools

from hypothesis import assume, given
from hypothesis import strategies as st

from trainprobe.train.layout import Layout
from trainprobe.train.pipeline import Pass, Transfer, passes_in_flight, schedule


def pipeline(ranks, chunks, micro_batches):
    return Layout(1, 1, 1, 1, ranks, 1, False, True, 1, micro_batches, (range(1),) * (ranks * chunks))


def test_ranks_alternate_once_the_pipeline_is_full():
    def spelled(rank):
        passes = (each for each in schedule(pipeline(3, 1, 4), "1f1b", rank, trains=True) if isinstance(each, Pass))
        return " ".join(f"{'FB'[each.is_backward]}{each.micro_batch}" for each in passes)

    assert [spelled(0), spelled(2)] == ["F0 F1 F2 B0 F3 B1 B2 B3", "F0 B0 F1 B1 F2 B2 F3 B3"]


@given(st.integers(2, 5), st.integers(1, 3), st.integers(1, 12), st.sampled_from(["1f1b", "gpipe"]), st.booleans())
def test_no_rank_waits_for_ever_and_every_pass_has_its_input(ranks, chunks, micro_batches, kind, trains):
    assume(chunks == 1 or (kind == "1f1b" and micro_batches % max(1, micro_batches // ranks) == 0))
    layout, last = pipeline(ranks, chunks, micro_batches), ranks * chunks - 1
    left = [schedule(layout, kind, rank, trains=trains) for rank in range(ranks)]
    for rank, actions in enumerate(left if trains else ()):
        held = itertools.accumulate(1 - 2 * each.is_backward for each in actions if isinstance(each, Pass))
        assert max(held) == passes_in_flight(layout, kind, rank)
    done, arrived = [], {Pass(0, number, False) for number in range(micro_batches)}
    while any(left):
        before = sum(map(len, left))
        for actions in filter(None, left):
            if isinstance(action := actions[0], Transfer):
                both = [left[each.stage % ranks] for each in (action.source, action.source.next)]
                if all(own[:1] == [action] for own in both):
                    assert action.source in done
                    arrived.add(action.source.next)
                    del both[0][0], both[1][0]
            else:
                assert action in arrived and action not in done
                done.append(actions.pop(0))
                arrived |= {action._replace(is_backward=True)} if action.stage == last else set()
        assert sum(map(len, left)) < before
    assert len(done) == (last + 1) * micro_batches * (1 + trains)
