"""Stand-ins for the operators that MindSpore has on Ascend alone, each doing what its documentation says.

They check how the trainer calls those operators, and tell nothing of the device.
"""

import collections
import contextlib
import math
from unittest import mock

import mindspore as ms
import numpy as np
from mindspore import Tensor, communication, mint, ops
from mindspore.ops import auto_generate

from trainprobe.train.mindspore import ascend
from trainprobe.train.mindspore.collectives import Group

_REAL_ALL_GATHER = ops.AllGather


def _group(name):
    return Group(communication.get_group_size(name), communication.get_rank(name), name)


def AllGather(group):
    return lambda x: _group(group).gather(x, 0) if x.dtype == ms.float32 else _REAL_ALL_GATHER(group)(x)


def ReduceScatter(group):
    return lambda x: _group(group).scatter_sum(x, 0)


def AlltoAllV(group):
    def exchange(x, sent, received):
        ranks = _group(group)
        counts = ranks.stacked(Tensor(sent, ms.float32)).asnumpy().astype(int)
        assert x.shape == (sum(sent),) and counts[:, ranks.place].tolist() == received
        return ranks.exchange(x, counts)

    return exchange


def Send(tag, receiver, group, group_back):
    assert receiver == 1 - communication.get_rank(group)
    return _group(group).send


def Receive(tag, sender, shape, dtype, group, group_back):
    assert sender == 1 - communication.get_rank(group)
    return lambda: _group(group).receive(tuple(shape), dtype)


def flash_attention_score(query, key, value, head_num, attn_mask, scalar_value, input_layout, sparse_mode):
    assert (input_layout, head_num, value.shape) == ("BSND", query.shape[2], key.shape)
    hidden, (queries, keys) = attn_mask.asnumpy().astype(bool), (query.shape[1], key.shape[1])
    if sparse_mode == 3:
        assert hidden.shape == (2048, 2048)
        hidden = hidden[keys - queries : keys, :keys]
    key, value = (ops.repeat_interleave(x, head_num // x.shape[2], 2) for x in (key, value))
    scores = mint.matmul(query.permute(0, 2, 1, 3), key.permute(0, 2, 3, 1)) * scalar_value
    weights = mint.softmax(mint.where(Tensor(~hidden), scores, -math.inf), -1)
    return mint.matmul(weights, value.permute(0, 2, 1, 3)).permute(0, 2, 1, 3)


def GroupedMatmul(split_item, group_type):
    def product(rows, stacks, *others):
        *unused, ends = others
        assert (split_item, group_type, unused) == (3, 0, [None] * 5)
        bounds = zip(
            np.append(0, ends.asnumpy()).tolist(), ends.asnumpy().tolist(), ops.unstack(stacks[0]), strict=False
        )
        return [mint.cat([mint.matmul(rows[0][start:end], matrix) for start, end, matrix in bounds if start < end])]

    return product


def AdamW():
    def update(weight, mean, square, _, gradient, step, rate, first, second, decay, eps, amsgrad, maximize):
        count = float(step[0]) + 1
        ops.assign(mean, mean * first + gradient * (1 - first))
        ops.assign(square, square * second + gradient * gradient * (1 - second))
        change = mean / (1 - first**count) / (mint.sqrt(square / (1 - second**count)) + eps)
        ops.assign(weight, weight * (1 - rate * decay) - change * rate)

    return update


@contextlib.contextmanager
def as_on_ascend():
    """Yields how often each was used."""
    used = collections.Counter()

    def counting(stand_in):
        return lambda *args, **kwargs: used.update([stand_in.__name__]) or stand_in(*args, **kwargs)

    of_ops = AllGather, ReduceScatter, AlltoAllV, Send, Receive, flash_attention_score
    with (
        mock.patch.multiple(ascend, is_used=lambda: True, takes=lambda x: True),
        mock.patch.multiple(ops, **{each.__name__: counting(each) for each in of_ops}),
        mock.patch.multiple(auto_generate, GroupedMatmul=counting(GroupedMatmul), AdamW=counting(AdamW)),
    ):
        yield used
