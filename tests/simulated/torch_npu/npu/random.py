"""The default generator, whose state is a seed and an offset."""

import torch
from torch_npu._library import state


def manual_seed(seed):
    state.seed, state.offset = int(seed), 0


def manual_seed_all(seed):
    state.seed, state.offset = int(seed), 0


def initial_seed():
    return state.seed


def get_rng_state(device="npu"):
    generator = torch.Generator("npu").manual_seed(state.seed)
    generator.set_offset(state.offset)
    return generator.get_state()


def set_rng_state(new_state, device="npu"):
    generator = torch.Generator("npu").set_state(new_state)
    state.seed, state.offset = generator.initial_seed(), generator.get_offset()


def get_rng_state_all():
    return [get_rng_state()]


def set_rng_state_all(new_states):
    set_rng_state(*new_states)
