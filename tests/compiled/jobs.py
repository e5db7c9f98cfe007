"""A small decoder with faults that can be switched on, the ways to compile it, and faults of the compiler."""

import contextlib
import dataclasses
import linecache
from collections.abc import Callable
from unittest import mock

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, VOCABULARY = 32, 50
aten = torch.ops.aten


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_wrong):
        gate = x.sigmoid()
        ctx.save_for_backward(gate)
        ctx.is_wrong = is_wrong
        return gate

    @staticmethod
    def backward(ctx, gradient):
        (gate,) = ctx.saved_tensors
        return gradient * gate * (1 if ctx.is_wrong else 1 - gate), None


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps, self.fault = nn.Parameter(torch.ones(WIDTH)), 1e-6, ""

    def forward(self, x):
        variance = x.float().square().mean(-1, keepdim=True)
        if self.fault == "detach":
            variance = variance.detach()
        return self.weight * (x * torch.rsqrt(variance + self.eps)).to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.fault = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), ""

    def forward(self, x):
        q, k, v = self.qkv(x).view(*x.shape[:2], 3, 2, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.fault != "mask")
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH)
        self.fault, self.breaks = "", False

    def forward(self, x):
        value, gate = self.up(x).chunk(2, -1)
        if self.breaks:
            torch._dynamo.graph_break()
        if self.fault == "cast":
            value = value.bfloat16().to(x.dtype)
        return self.down(self.act(value) * Gate.apply(gate, self.fault == "backward"))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = Norm(), Attention(), Norm(), Mlp()
        self.drop, self.fault = nn.Identity(), ""

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return torch.add(x, self.drop(self.mlp(self.norm2(x))), alpha=0.9 if self.fault == "residual" else 1.0)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList([Block(), Block()])
        self.head, self.reentrant = nn.Linear(WIDTH, VOCABULARY), None

    def layer(self, layer, x):
        return layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)

    def forward(self, tokens):
        x = self.layer(self.layers[1], self.layer(self.layers[0], self.embed(tokens)))
        return 5 * torch.tanh(self.head(x) / 5)


def loss_of(logits, tokens, smoothing):
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens.roll(-1, 1).flatten(), label_smoothing=smoothing)


@dataclasses.dataclass(frozen=True)
class Job:
    compiles: str = ""  # "model", "layers", "loss", "function" or "step"
    backend: str | Callable = "aot_eager"
    precision: str = "float32"  # or "bfloat16", "autocast"
    settings: tuple = ()  # a module's path, an attribute and its value
    smoothing: float = 0.0
    lengths: tuple = (8, 8)
    compiler: Callable = contextlib.nullcontext  # plants a fault in it

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def __call__(self):
        """Returns the losses, and the state that the job leaves."""
        torch._dynamo.reset()
        torch.manual_seed(0)
        model = Decoder().to(torch.bfloat16 if self.precision == "bfloat16" else torch.float32)
        for path, name, value in self.settings:
            setattr(model.get_submodule(path), name, value)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

        def compiled(part, code):
            return torch.compile(code, backend=self.backend) if part == self.compiles else code

        for layer in model.layers if self.compiles == "layers" else ():
            layer.compile(backend=self.backend)
        net, criterion = compiled("model", model), compiled("loss", loss_of)
        forward = compiled("function", lambda tokens: criterion(net(tokens), tokens, self.smoothing))

        def step(tokens):
            with torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "autocast"):
                loss = forward(tokens)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        step = compiled("step", step)
        with self.compiler():
            losses = [step(torch.randint(VOCABULARY, (4, length))).item() for length in self.lengths]
        return losses, [own.tolist() for own in model.state_dict().values()], torch.get_rng_state().tolist()


def source_of(comparison):
    return linecache.getline(comparison.origin["file"], comparison.origin["line"])


def swapping(old, new, which=-1):
    """A back end that exchanges one operator of each graph."""

    def backend(module, inputs):
        nodes = [node for own in module.modules() for node in own.graph.nodes if node.target is old]
        for node in nodes[which:][:1]:
            node.target, node.kwargs = new, {}
            node.graph.owning_module.recompile()
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    return backend


@contextlib.contextmanager
def inductor_with(**settings):
    """Its caches must not learn a planted fault."""
    from torch._functorch import config as autograd
    from torch._inductor import config

    with config.patch(fx_graph_cache=False, **settings), autograd.patch(enable_autograd_cache=False):
        yield


@contextlib.contextmanager
def decomposing(operator, function):
    from torch._inductor import compile_fx

    table = {**compile_fx.select_decomp_table(), operator: function}
    with inductor_with(), mock.patch.object(compile_fx, "select_decomp_table", lambda: table):
        yield


@contextlib.contextmanager
def lowering(operator, wrap):
    from torch._inductor.lowering import lowerings

    with inductor_with(), mock.patch.dict(lowerings, {operator: wrap(lowerings)}):
        yield


def wrong_decomposition():
    """SiLU with the constant of the quick GELU."""
    return decomposing(aten.silu.default, lambda x: x * torch.sigmoid(1.702 * x))


def wrong_backward_decomposition():
    return decomposing(aten.tanh_backward.default, lambda gradient, y: gradient * (1 - y))


def wrong_lowering():
    return lowering(aten.rsqrt.default, lambda lowerings: lowerings[aten.reciprocal.default])


def wrong_pass():
    """Folds a division into the `tanh` that follows it, and forgets it. Neither operator fails alone."""

    def fold(graph):
        for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
            if node.args[0].target in (aten.div.Tensor, aten.mul.Tensor):
                node.args = (node.args[0].args[0],)

    return inductor_with(post_grad_custom_post_pass=fold)
