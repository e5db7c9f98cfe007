"""Other kinds of models and of loops than a decoder's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.runs import Lambda
from tests.selfcheck.results import fault, held


def fit(model, loss_of, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(3):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def classify(*shape):
    return lambda model: F.cross_entropy(model(torch.randn(shape)), torch.randint(5, shape[:1]))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def images(*middle):
    return nn.Sequential(nn.Conv2d(3, 8, 3), *middle, nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 5))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.BatchNorm2d(8),
        lambda: nn.BatchNorm2d(8, track_running_stats=False),
        lambda: Lambda(lambda x: F.batch_norm(x, None, None, training=True)),
        lambda: nn.utils.spectral_norm(nn.Conv2d(8, 8, 1)),
        lambda: Lambda(lambda x: x + torch.randn_like(x)),
        lambda: nn.Dropout2d(0.3),
    ],
    ids=["batch-norm", "no-statistics", "functional", "spectral-norm", "noise", "dropout"],
)
@pytest.mark.sampled(3)
def test_layers_with_statistics_or_draws_are_no_fault(check, layer):
    assert "repeat" in held(check(fit, images(layer()), classify(4, 3, 8, 8)))


def test_a_softmax_over_the_batch_is_placed(check):
    model = images(Lambda(lambda x: x.softmax(0)))
    code, module, line = fault(check(fit, model, classify(4, 3, 8, 8)))
    assert (code, module) == ("samples-leak", "1") and "softmax(0)" in line


class Sequence(nn.Module):
    def __init__(self, inner, pooled_axis=None):
        super().__init__()
        self.embed, self.inner, self.head = nn.Embedding(40, 16), inner, nn.Linear(16, 40)
        self.pooled_axis = pooled_axis

    def forward(self, tokens):
        hidden = self.inner(self.embed(tokens))
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        return self.head(hidden if self.pooled_axis is None else hidden.mean(self.pooled_axis))


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, **options), 2, enable_nested_tensor=False)


def next_tokens(time_axis):
    def loss(model):
        tokens = torch.randint(40, (13, 4) if time_axis == 0 else (4, 13))
        inputs, targets = tokens.narrow(time_axis, 0, 12), tokens.narrow(time_axis, 1, 12)
        return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())

    return loss


def labelled(*shape, axis=0):
    return lambda model: F.cross_entropy(model(torch.randint(40, shape)), torch.randint(40, shape[axis : axis + 1]))


def test_time_may_come_first(check):
    assert held(check(fit, Sequence(nn.LSTM(16, 16)), next_tokens(0))) >= {"samples", "causal", "labels"}


@pytest.mark.acceptance
def test_time_may_come_first_in_a_classifier(check):
    assert "samples" in held(check(fit, Sequence(encoder(), 0), labelled(12, 4, axis=1)))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("model", "loss", "code"),
    [
        (lambda: Sequence(nn.GRU(16, 16)), next_tokens(1), "samples-leak"),
        (lambda: Sequence(encoder(), 1), labelled(4, 12), "samples-leak"),
        (lambda: Sequence(encoder()), next_tokens(0), "future-leaks"),
        (lambda: Sequence(nn.LSTM(16, 8, batch_first=True, bidirectional=True)), next_tokens(1), "future-leaks"),
    ],
    ids=["gru", "encoder", "no-mask", "bidirectional"],
)
def test_a_wrong_axis_or_direction_is_placed(check, model, loss, code):
    found, module, _ = fault(check(fit, model(), loss))
    assert found == code and module.startswith("inner")


def test_one_sequence_needs_no_batch_axis(check):
    tokens = torch.randint(40, (20,))
    result = check(fit, Sequence(nn.Identity()), lambda model: F.cross_entropy(model(tokens[:-1]), tokens[1:]))
    assert held(result) >= {"causal", "labels"}


@pytest.mark.parametrize(("lengths", "is_padding"), [((13, 5, 8, 13), True), ((13, 3, 13, 13), False)])
def test_a_run_of_one_token_is_padding_only_in_several_rows(check, lengths, is_padding):
    def loss(model):
        tokens = torch.randint(1, 40, (4, 13)) * (torch.arange(13) < torch.tensor(lengths)[:, None])
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    result = check(fit, Sequence(nn.Identity()), loss)
    assert fault(result)[0] == "loss-counts-padding" if is_padding else "labels" in held(result)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 5)

    def forward(self, nodes, neighbours):
        return neighbours @ self.layer(nodes)


def test_the_nodes_of_a_graph_are_no_samples(check):
    result = check(fit, Graph(), lambda model: model(torch.randn(9, 8), torch.rand(9, 9)).square().mean())
    assert "samples" not in held(result)


def test_a_script_that_calls_the_parts_gets_their_full_names(check):
    model = nn.ModuleDict({"body": Sequence(encoder(batch_first=True)), "head": nn.Linear(40, 40)})
    code, module, _ = fault(check(fit, model, lambda _: next_tokens(1)(lambda ids: model.head(model.body(ids)))))
    assert (code, module) == ("future-leaks", "body.inner.layers.0.self_attn")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("loss", [F.mse_loss, F.cross_entropy])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_micro_batches_of_unequal_sizes_need_weights(check, loss, is_weighted):
    def train():
        model = nn.Sequential(nn.Linear(8, 5))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            for size in (7, 3):
                targets = torch.randn(size, 5) if loss is F.mse_loss else torch.randint(5, (size,))
                (loss(model(torch.randn(size, 8)), targets) * (size / 10 if is_weighted else 0.5)).backward()
            optimizer.step()
            optimizer.zero_grad()

    result = check(train)
    assert "accumulation" in held(result) if is_weighted else fault(result)[0] == "mean-of-means"


@pytest.mark.parametrize("factor", [3, 2])
def test_a_registered_operator_s_backward_is_checked(check, factor):
    @torch.library.custom_op(f"selfcheck{factor}::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy(force=True) ** 3)

    cube.register_autograd(
        lambda ctx, gradient: factor * ctx.saved_tensors[0] ** 2 * gradient,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    result = check(fit, nn.Sequential(nn.Linear(8, 5), Lambda(cube)), classify(4, 8))
    assert "derivatives" in held(result) if factor == 3 else fault(result)[:2] == ("wrong-derivative", "1")


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("angles", "is_rounded"),
    [
        (lambda positions, rates: positions * rates, False),
        (lambda positions, rates: (positions[:100] * rates).bfloat16(), False),
        (lambda positions, rates: positions.bfloat16() * rates.bfloat16(), True),
        (lambda positions, rates: (4 * positions * rates).half().float(), True),
    ],
    ids=["float32", "short", "bfloat16", "float16"],
)
def test_large_angles_must_not_be_rounded(check, angles, is_rounded):
    given = torch.arange(300.0)[:, None], 100 ** -torch.linspace(0, 1, 5)
    result = check(fit, nn.Sequential(nn.Linear(8, 5), Lambda(lambda x: x * angles(*given).sin()[-1])), classify(4, 8))
    assert fault(result)[:2] == ("angles-rounded", "1") if is_rounded else "angles" in held(result)


class Attach(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, loss: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: (gradient, gradient.new_ones(())))


@pytest.mark.parametrize("is_used", [True, False])
def test_an_attached_loss_must_get_a_gradient(check, is_used):
    layer = Lambda(lambda x: [x, Attach.apply(x, x.square().mean())][is_used])
    result = check(fit, nn.Sequential(nn.Linear(8, 5), layer), classify(4, 8))
    assert "repeat" in held(result) if is_used else fault(result)[:2] == ("loss-not-attached", "1")


class Momentum(torch.optim.Optimizer):
    """Its state is float32, whatever the weights are. With `counts_outside`, its warm-up is no part of the state."""

    def __init__(self, weights, counts_outside=False):
        super().__init__(weights, {"lr": 0.1})
        if counts_outside:
            self.updates = 0

    @torch.no_grad()
    def step(self):
        if hasattr(self, "updates"):
            self.updates += 1
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["momentum"] = 0.9 * state.get("momentum", 0) + weight.grad.float()
            weight -= 0.01 * min(1, getattr(self, "updates", 10) / 10) * state["momentum"].to(weight.dtype)


@pytest.mark.parametrize(
    ("dtype", "counts_outside", "words"),
    [(torch.float32, False, ""), (torch.bfloat16, False, "float32 into bfloat16"), (torch.float32, True, "`updates`")],
)
def test_an_optimizer_s_state_must_come_back(check, dtype, counts_outside, words):
    model = nn.Sequential(nn.Linear(8, 5)).to(dtype)
    optimizer = Momentum(model.parameters(), counts_outside)
    result = check(fit, model, lambda model: model(torch.randn(4, 8, dtype=dtype)).square().mean(), optimizer)
    if words:
        assert fault(result)[0] == "optimizer-not-saved" and words in result.findings[0].message
    else:
        assert "saving" in held(result)


def test_a_weight_that_the_state_dict_leaves_out_is_named_and_kept(check):
    class Forgetful(nn.Sequential):
        def state_dict(self):
            return {name: value for name, value in super().state_dict().items() if not name.startswith("1.")}

    model = Forgetful(nn.Linear(8, 8), nn.Linear(8, 5))
    before = model[1].weight.detach().clone()
    assert fault(check(fit, model, classify(4, 8)))[:2] == ("not-saved", "1")
    assert torch.allclose(model[1].weight, before, atol=0.01) and model.training


def test_a_model_that_only_the_loop_can_call_is_inconclusive(check):
    tickets = []

    def loss(model):
        tickets.append(1)
        return model(torch.randn(4, 8)).sum()

    result = check(fit, nn.Sequential(nn.Linear(8, 5), Lambda(lambda x: x * tickets.pop())), loss)
    assert result.verdict == "inconclusive" and "outside the job's loop (IndexError)" in result.findings[0].message


def test_a_job_without_modules_is_inconclusive(check):
    weight = torch.randn(8, requires_grad=True)
    result = check(fit, None, lambda _: (weight * torch.randn(8)).square().sum(), torch.optim.SGD([weight], lr=0.1))
    assert result.verdict == "inconclusive" and "nothing could be rerun" in result.findings[0].message
