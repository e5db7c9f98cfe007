import itertools

import pytest

from trainprobe.collect.patches import Patches


@pytest.mark.parametrize("is_inherited", [False, True])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_stacks_may_be_undone_in_any_order(order, is_inherited):
    owner = type("Base", (), {"run": staticmethod(lambda: "")})
    owner = type("Derived", (owner,), {}) if is_inherited else owner
    before, stacks = dict(vars(owner)), [Patches() for _ in order]
    for number, stack in enumerate(stacks):
        stack.set(owner, "run", lambda inner=owner.run, number=number: f"{inner()}{number}")
    for done, number in enumerate(order):
        assert all(str(active) in owner.run() for active in order[done:])
        stacks[number].undo()
    assert dict(vars(owner)) == before


def test_another_librarys_patch_on_top_stays():
    owner, patches = type("Owner", (), {"run": print}), Patches()
    patches.set(owner, "run", repr)
    owner.run = ascii
    patches.undo()
    assert owner.run is ascii
