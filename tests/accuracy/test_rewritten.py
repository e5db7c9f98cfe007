"""Plain code against fused kernels, in bfloat16 and float32, with another summation order."""

import concurrent.futures
import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainprobe
from tests.runs import Lambda, cli, codes, edit_json, fit, mlp, place
from tests.suite import fused
from tests.suite.kernels import Kernel, OtherKernels

DTYPES = [torch.bfloat16, torch.float32]


def _normalised(x, weight):
    wide = x.float()
    return weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def _angles(x):
    angles = torch.outer(torch.arange(x.shape[-2]), 0.8 ** torch.arange(32)).repeat(1, 2)
    return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def _rotary(x, weight):
    cos, sin = _angles(x)
    return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin


class NormOfOneSample(fused.Norm):
    """A partial sum of the weight's gradient is lost."""

    @staticmethod
    def differentiate(ctx, gradient):
        right = fused.Norm.differentiate(ctx, gradient)
        return right[0], (gradient * ctx.saved_tensors[0])[:, :-4].sum((0, 1)).to(right[1].dtype), *right[2:]


class SiluAsGate(fused.Silu):
    @staticmethod
    def differentiate(ctx, gradient):
        return ((gradient * ctx.saved_tensors[0].sigmoid()).to(ctx.saved_tensors[0].dtype),)


class RotaryOneWay(fused.Rotary):
    @staticmethod
    def differentiate(ctx, gradient):
        return fused.Rotary.compute(ctx, gradient, *ctx.saved_tensors).bfloat16(), None, None


def _norm(function):
    return lambda x, weight: function.apply(x, weight, None, 1e-6, False, 0)


# Plain code, a right kernel, and one whose backward pass is wrong.
PARTS = {
    "norm": (_normalised, _norm(fused.Norm), _norm(fused.NormWithoutMean)),
    "norm-weight": (lambda x, w: F.rms_norm(x, (64,), w, 1e-6), _norm(fused.Norm), _norm(NormOfOneSample)),
    "activation": (lambda x, _: F.silu(x), lambda x, _: fused.Silu.apply(x), lambda x, _: SiluAsGate.apply(x)),
    "rotary": (
        _rotary,
        lambda x, _: fused.Rotary.apply(x, *_angles(x)),
        lambda x, _: RotaryOneWay.apply(x, *_angles(x)),
    ),
}


class Part(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(64))

    def forward(self, x):
        return self.function(x, self.weight)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.part, self.up, self.down = Part(function), nn.Linear(64, 96), nn.Linear(96, 64)

    def forward(self, x):
        return x + self.down(self.up(self.part(x)).tanh())


def train(model, dtype, *, other=False, hidden=False, kernel=None, loss_of=F.cross_entropy, **options):
    model.to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), **{"lr": 1e-4, **options})
    device = OtherKernels(model, kernel) if other else contextlib.nullcontext()
    with device, fused.rewritten([], hidden=hidden):
        for step in range(2):
            tokens = torch.randint(100, (2, 24), generator=torch.Generator().manual_seed(step))
            loss_of(model(tokens).flatten(0, 1).float(), tokens.roll(1).flatten()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()


def around(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(100, 64), *(build() for build in middle), nn.Linear(64, 100))


@pytest.mark.parametrize("hidden", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PARTS)
def test_a_fused_kernel_is_judged_by_the_plain_code(name, dtype, hidden, record):
    plain, right, wrong = (
        record(lambda n=n, f=f: train(around(lambda: Block(f)), dtype, other=bool(n), hidden=hidden))
        for n, f in enumerate(PARTS[name])
    )
    for runs in ((plain, right), (right, plain)):
        assert trainprobe.compare(*runs).verdict == "match", trainprobe.compare(*runs).findings
    for runs in ((plain, wrong), (wrong, plain)):
        assert place(trainprobe.compare(*runs), "phase", "module") == ("backward", "1.part")


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_shift_whose_gradient_cancels_between_samples(is_fused, record):
    """The CPU's kernel adds it up in bfloat16, and the running sum is far above its end."""

    def job(other):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 24), nn.LayerNorm(24)).bfloat16()
        pulls = torch.randn(1, 1, 24) * torch.tensor([1, 1, -1, -0.9]).reshape(4, 1, 1) + 0.1 * torch.randn(4, 64, 24)
        x = torch.randn(4, 64, 16).bfloat16()
        with (
            OtherKernels(model, rounds_differently=other),
            fused.rewritten(fused.patches(model, "norm") * (other and is_fused), hidden=False),
        ):
            fit(model, 1, lambda model, _: (model(x) * pulls).sum())

    comparison = trainprobe.compare(record(job, False), record(job, True))
    assert comparison.verdict == "match", comparison.findings


def _chunked(weigh):
    def loss_of(logits, labels):
        chunks = list(zip(logits.split(32), labels.split(32), strict=True))
        return sum(fused.CrossEntropy.apply(*chunk) * weigh(len(chunk[1])) for chunk in chunks)

    return loss_of


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_chunked_loss_that_takes_a_mean_of_means(dtype, record):
    plain = record(train, around(), dtype)
    right, wrong = (
        record(lambda w=weigh: train(around(), dtype, other=True, loss_of=_chunked(w)))
        for weigh in (lambda count: count / 48, lambda count: 0.5)
    )
    assert trainprobe.compare(plain, right).verdict == "match"
    assert trainprobe.compare(plain, wrong).verdict == "diverged"


@pytest.mark.parametrize(("op", "function"), [("softplus", F.softplus), ("sigmoid", torch.sigmoid), ("exp", torch.exp)])
def test_a_kernel_that_is_a_tenth_off_where_its_result_is_tiny(op, function, record):
    def job(**options):
        train(
            around(lambda: nn.Linear(64, 64), lambda: Lambda(lambda x: x * function(x - 4))), torch.bfloat16, **options
        )

    bench = record(job)
    assert trainprobe.compare(bench, record(lambda: job(other=True))).verdict == "match"
    wrong = trainprobe.compare(bench, record(lambda: job(other=True, kernel=Kernel(op, "2", lambda y, _: y * 1.1))))
    assert place(wrong, "phase", "module") == ("forward", "2")
    assert wrong.findings[0].evidence["factor"] == pytest.approx(1.1, abs=0.01)
    assert "times the benchmark's" in wrong.findings[0].message


def test_an_error_that_only_a_wide_bound_excuses_is_no_match(record):
    """Of a hidden kernel in both runs, not even whether its derivative jumps is known."""

    def job(function, other):
        train(
            around(lambda: nn.Linear(64, 64), lambda: Lambda(function.apply)), torch.bfloat16, other=other, hidden=True
        )

    def wrong(change):
        methods = {"differentiate": lambda ctx, g: fused.Silu.differentiate(ctx, change(g))}
        return type("Silu", (fused.Silu,), {"__module__": fused.Silu.__module__, **methods})

    tenth, bench = wrong(lambda g: g + 0.1 * g.flip(-1)), record(job, fused.Silu, False)
    assert trainprobe.compare(bench, record(job, fused.Silu, True)).verdict == "match"
    comparison = trainprobe.compare(bench, record(job, tenth, True))
    assert (comparison.verdict, codes(comparison)) == ("inconclusive", ["bound-too-wide"])
    assert comparison.findings[0].module == "2"
    scaled = trainprobe.compare(bench, record(job, wrong(lambda g: g * 1.1), True))  # no kink gives a factor
    assert place(scaled, "phase", "module") == ("backward", "2")


def test_unseen_compiled_layers_match_only_where_rounding_hides_nothing(record):
    def job(dtype, other):
        model = around(lambda: nn.Linear(64, 64), nn.Tanh)
        if other:
            model[1].forward = lambda x: (
                sum(map(F.linear, x.chunk(2, -1), model[1].weight.chunk(2, -1))) + model[1].bias
            )
        if other:  # such code runs between graphs, where it is not seen
            model.forward = torch.compiler.disable(model.forward)
        train(torch.compile(model, backend="eager") if other else model, dtype)

    verdicts = [trainprobe.compare(record(job, dtype, False), record(job, dtype, True)) for dtype in DTYPES]
    assert [comparison.verdict for comparison in verdicts] == ["inconclusive", "match"]
    assert "TORCH_COMPILE_DISABLE" in verdicts[0].findings[0].advice
    for marker in verdicts[0].runs[1].workers[0].steps.values():  # format version 1 has no settings of compiled modules
        edit_json(marker.child("step.json").path, module_settings={})
    assert trainprobe.compare(*(run.folder.path for run in verdicts[0].runs)).verdict == "inconclusive"


def test_the_loss_of_an_unrecorded_step_is_no_unseen_layer(record):
    def job(other):
        model = mlp().bfloat16()
        with OtherKernels(model, rounds_differently=other):
            fit(model, 3, lambda model, x: model(x.bfloat16()).float().square().mean())

    comparison = trainprobe.compare(record(job, False, steps=[1, 2]), record(job, True, steps=[1, 2]))
    assert comparison.verdict == "match", comparison.findings


class Elsewhere(nn.Module):
    def __init__(self, call, factor):
        super().__init__()
        self.call, self.layers = call, nn.Sequential(nn.Linear(64, 64), Lambda(lambda x: x * factor), nn.Linear(64, 64))

    def forward(self, x):
        return self.call(self.layers, x)


def _on_a_thread(layers, x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(layers, x).result()


@pytest.mark.parametrize("call", [_on_a_thread, lambda layers, x: torch.vmap(layers)(x)])
def test_other_layers_that_cannot_be_recorded_hide_no_fault(call, record):
    bench, same, wrong = (record(train, around(lambda f=f: Elsewhere(call, f)), torch.bfloat16) for f in (1, 1, 1.03))
    assert trainprobe.compare(bench, same).verdict == "match"
    comparison = trainprobe.compare(bench, wrong)
    assert (comparison.verdict, comparison.findings[0].module) == ("inconclusive", "1")


class Attention(nn.Module):
    def __init__(self, fuses=False, swaps=False, scale=0.125, fill=None, lowers=False):
        super().__init__()
        parts = [nn.Linear(64, 64) for _ in range(3)]
        self.settings = fuses, swaps, scale, fill, lowers
        if fuses:
            self.qkv = nn.utils.skip_init(nn.Linear, 64, 192)
            self.qkv.load_state_dict(
                {key: torch.cat([p.state_dict()[key] for p in parts]) for key in ("weight", "bias")}
            )
        else:
            self.q, self.k, self.v = parts

    def forward(self, x):
        fuses, swaps, scale, fill, lowers = self.settings
        q, k, v = self.qkv(x).chunk(3, -1) if fuses else (self.q(x), self.k(x), self.v(x))
        q, k = (k, q) if swaps else (q, k)
        if fill is None:
            return x + F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        weights = (q @ k.mT * torch.tensor(scale) + torch.full((24, 24), fill).triu(1)).softmax(-1)
        return x + (weights.half().float() if lowers else weights) @ v


@pytest.mark.parametrize("dtype", DTYPES)
def test_fused_weights_are_judged_call_by_call(dtype, record):
    def job(swaps=False, **options):
        train(around(lambda: Attention(True, swaps), lambda: Attention(True)), dtype, other=True, **options)

    bench = record(train, around(Attention, Attention), dtype)
    assert codes(trainprobe.compare(bench, record(job))) == []
    assert place(trainprobe.compare(bench, record(job, True)), "phase", "module") == ("forward", "1")
    rows_lost = Kernel(
        "mm", "2.qkv", lambda result, _: result * (torch.arange(len(result)) % 4 > 0)[:, None], 0, True, 1
    )
    wrong = trainprobe.compare(bench, record(lambda: job(kernel=rows_lost)))
    assert place(wrong, "phase", "module") in (("backward", "2"), ("backward", "2.qkv"))


@pytest.mark.parametrize("fill", [-100.0, -1e4, -1e9])
def test_a_large_finite_mask_hides_nothing(fill, record):
    def job(**options):
        train(around(lambda: Attention(**options)), torch.float32, other=bool(options))

    bench = record(job)
    assert trainprobe.compare(bench, record(lambda: job(fill=fill))).verdict == "match"
    for fault in ({"scale": 0.126}, {"lowers": True}):
        assert place(trainprobe.compare(bench, record(lambda f=fault: job(fill=fill, **f))), "module") == ("1",)


def test_wide_weights_whose_fingerprints_are_summed_in_another_order(record, monkeypatch):
    def job():
        torch.manual_seed(0)
        fit(nn.Sequential(nn.Linear(16, 16384), nn.Linear(16384, 8)), 1)

    bench = record(job)
    real, calls = torch.Tensor.__matmul__, []

    def one_running_sum(weights, tile):
        calls.append(len(weights))
        return sum(map(real, weights.split(4, -1), tile.split(4, -2)))

    monkeypatch.setattr(torch.Tensor, "__matmul__", one_running_sum)
    assert trainprobe.compare(bench, record(job)).verdict == "match" and calls


def test_a_match_says_how_sharp_it_is(record):
    def job(size):
        model = mlp()
        with OtherKernels(model, Kernel("gelu", "1", lambda result, _: result.double() * (1 + size))):
            fit(model)

    runs = record(fit, mlp()), record(job, 0.0)
    sharpness = trainprobe.compare(*runs).to_json()["sharpness"]
    assert 5e-7 <= sharpness["median"] <= sharpness["worst"] < 1e-5 and sharpness["worst_module"] in ("", "0", "1", "2")
    assert f"{sharpness['median']:.1e} in the median module" in cli("compare", *runs)[1]
    assert trainprobe.compare(runs[0], record(job, 1.5 * sharpness["worst"])).verdict == "diverged"
    assert trainprobe.compare(runs[0], record(job, sharpness["median"] / 5)).verdict == "match"


AMPLIFYING = {
    "root-near-zero": lambda x: (x * x + 1e-4).sqrt(),
    "divisor-near-zero": lambda x: x / (x.roll(1, 1).abs() + 0.05),
    "norm-of-an-offset": lambda x: F.layer_norm(x + 5, (64,)),
    "softmax-by-hand": lambda x: (lambda e: e / e.sum(-1, True))((6 * x - (6 * x).amax(-1, True).detach()).exp()),
    "fast-sine": lambda x: (20 * x).sin(),
    "empty-slice": lambda x: torch.cat([x[..., :64].tanh(), x[..., 64:]], -1),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", AMPLIFYING)
def test_code_that_amplifies_rounding_is_no_fault(name, dtype, record):
    def job(other):
        train(around(lambda: nn.Linear(64, 64), lambda: Lambda(AMPLIFYING[name])), dtype, other=other)

    comparison = trainprobe.compare(record(job, False), record(job, True))
    assert comparison.verdict == "match", comparison.findings


def test_a_norms_missing_term_is_found_below_the_noise_that_came_in(record):
    def job(function, other=True):
        torch.manual_seed(0)
        norm = Part(lambda x, weight: function(x, weight.repeat(32)))
        train(nn.Sequential(nn.Embedding(100, 2048), norm, nn.Linear(2048, 100)), torch.bfloat16, other=other)

    bench = record(job, _normalised, False)
    assert trainprobe.compare(bench, record(job, _norm(fused.Norm))).verdict == "match"
    wrong = trainprobe.compare(bench, record(job, _norm(fused.NormWithoutMean)))
    assert (place(wrong, "phase", "module"), codes(wrong)[0]) == (("backward", "1"), "gradient-term-differs")


def test_after_other_draws_nothing_that_depends_on_them_is_a_fault(record):
    def job(seed):
        model = around(lambda: Block(_normalised))
        generator = torch.Generator().manual_seed(seed)

        def loss_of(model, _):
            tokens = torch.multinomial(model(torch.arange(8)).softmax(-1), 3, generator=generator)
            return model(torch.tensor(tokens.tolist())).square().mean()

        fit(model, loss_of=loss_of)

    comparison = trainprobe.compare(record(job, 0), record(job, 1))
    assert (comparison.verdict, codes(comparison)) == ("inconclusive", ["random-draw-differs"])


def test_a_reshape_that_pairs_by_chance_is_not_blamed(record):
    def built_in(x):
        heads = x.view(2, 24, 2, 32).transpose(1, 2)
        keys = heads[:, :1].repeat(1, 2, 1, 1)
        return F.scaled_dot_product_attention(heads, keys, keys).reshape(2, 2, 24, 32).transpose(1, 2).flatten(2)

    def by_hand(x):
        heads = x.view(2, 24, 2, 32).transpose(1, 2)
        keys = heads[:, :1, None].broadcast_to(2, 1, 2, 24, 32).reshape(2, 2, 24, 32)
        return ((heads @ keys.mT / 32).softmax(-1) @ keys).transpose(1, 2).flatten(2)

    runs = (record(train, around(lambda f=f: Lambda(f)), torch.float32) for f in (built_in, by_hand))
    assert place(trainprobe.compare(*runs), "module", "op") == ("1", "torch.Tensor.matmul")
