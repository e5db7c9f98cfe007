"""Models of `transformers` against ports that are built differently: other nesting, order, masks and loss."""

import math

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from mindspore import Parameter, Tensor, mint, nn, ops

import trainprobe
from tests.mindspore import ports
from tests.runs import codes, place

WIDTH, HEADS, LENGTH, VOCABULARY = 32, 4, 10, 60
SIZE = WIDTH // HEADS


def ids(step):
    drawn = np.random.default_rng(step).integers(0, VOCABULARY, (2, LENGTH))
    return drawn, drawn[:, 1:].reshape(-1)


def fit_original(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
    for step in range(2):
        tokens = torch.from_numpy(ids(step)[0])
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def fit_port(model):
    ports.fit(model, ids, steps=2, loss_of=lambda x, y: ops.cross_entropy(model(x)[:, :-1].reshape(-1, VOCABULARY), y))


def parameter(tensor):
    return Parameter(Tensor(tensor.detach().numpy().copy()))


class Linear(nn.Cell):
    def __init__(self, weight, bias=None):
        super().__init__()
        self.w, self.b = parameter(weight), None if bias is None else parameter(bias)

    def construct(self, x):
        product = mint.matmul(x, self.w.T)
        return product if self.b is None else product + self.b


class RootMeanSquare(nn.Cell):
    def __init__(self, original, eps=1e-6):
        super().__init__()
        self.scale, self.eps = parameter(original.weight), eps

    def construct(self, x):
        return x * ops.rsqrt(x.square().mean(-1, keep_dims=True) + self.eps) * self.scale


def attend(q, k, v, rotate=lambda x: x):
    q, k, v = (x.reshape(len(x), LENGTH, HEADS, SIZE).swapaxes(1, 2) for x in (q, k, v))
    scores = ops.matmul(rotate(q) / math.sqrt(SIZE), rotate(k).swapaxes(2, 3))
    scores = scores.masked_fill(Tensor(np.triu(np.ones((LENGTH, LENGTH), bool), 1)), float("-inf"))
    return ops.matmul(ops.softmax(scores, -1), v).swapaxes(1, 2).reshape(-1, LENGTH, WIDTH)


class LlamaLayer(nn.Cell):
    """Flat, where the original has an attention module and an MLP."""

    def __init__(self, original, trap):
        super().__init__()
        attention, mlp = original.self_attn, original.mlp
        self.wk, self.wq, self.wv, self.wo = (Linear(getattr(attention, f"{n}_proj").weight) for n in "kqvo")
        self.w1, self.w2, self.w3 = (Linear(getattr(mlp, f"{n}_proj").weight) for n in ("gate", "down", "up"))
        self.attention_norm = RootMeanSquare(original.input_layernorm)
        self.ffn_norm = RootMeanSquare(original.post_attention_layernorm, 1e-5 if trap == "epsilon" else 1e-6)
        angles = np.outer(np.arange(LENGTH), (5e5 if trap == "theta" else 1e4) ** -(np.arange(0, SIZE, 2) / SIZE))
        self.cos, self.sin = (Tensor(f(np.tile(angles, 2)), ms.float32) for f in (np.cos, np.sin))

    def rotate(self, x):
        return x * self.cos + ops.cat([-x[..., SIZE // 2 :], x[..., : SIZE // 2]], -1) * self.sin

    def construct(self, x):
        h = self.attention_norm(x)
        keys = self.wk(h)
        x = x + self.wo(attend(self.wq(h), keys, self.wv(h), self.rotate))
        h = self.ffn_norm(x)
        return x + self.w2(self.w3(h) * ops.silu(self.w1(h)))


class Llama(nn.Cell):
    def __init__(self, original, trap=None):
        super().__init__()
        self.table = parameter(original.model.embed_tokens.weight)
        self.blocks = nn.SequentialCell([LlamaLayer(x, n and trap) for n, x in enumerate(original.model.layers)])
        self.norm_out = RootMeanSquare(original.model.norm)

    def construct(self, tokens):
        return mint.matmul(self.norm_out(self.blocks(ops.gather(self.table, tokens, 0))), self.table.T)


def layer_norm(original):
    gamma, beta = (Tensor(weight.detach().numpy().copy()) for weight in original.parameters())
    return nn.LayerNorm((WIDTH,), gamma_init=gamma, beta_init=beta, epsilon=1e-5)


class GptLayer(nn.Cell):
    """Its weights are the transposes of the original's."""

    def __init__(self, original, trap):
        super().__init__()
        fused = original.attn.c_attn
        self.qkv = Linear(fused.weight.T, fused.bias)
        self.out, self.up, self.down = (
            Linear(x.weight.T, x.bias) for x in (original.attn.c_proj, original.mlp.c_fc, original.mlp.c_proj)
        )
        self.first, self.second, self.act = layer_norm(original.ln_1), layer_norm(original.ln_2), nn.GELU(not trap)

    def construct(self, x):
        h = self.first(x)
        x = x + self.out(attend(*self.qkv(h).split(WIDTH, -1)))
        return x + self.down(self.act(self.up(self.second(x))))


class Gpt(nn.Cell):
    def __init__(self, original, trap=None):
        super().__init__()
        body = original.transformer
        self.table, self.places, self.final = (
            parameter(body.wte.weight),
            parameter(body.wpe.weight),
            layer_norm(body.ln_f),
        )
        self.blocks = nn.SequentialCell([GptLayer(x, n and trap) for n, x in enumerate(body.h)])

    def construct(self, tokens):
        return mint.matmul(self.final(self.blocks(self.table[tokens] + self.places)), self.table.T)


def original_of(port, attention="eager"):
    torch.manual_seed(0)
    shared = {"vocab_size": VOCABULARY, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    shared |= {"tie_word_embeddings": True, "attn_implementation": attention, "initializer_range": 0.1}
    if port is Llama:
        sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": HEADS}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **shared)).train()
    sizes = {"n_embd": WIDTH, "n_layer": 2, "n_head": HEADS, "n_positions": LENGTH}
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropout, **shared)).train()


def compared(record, port, trap=None, attention="eager"):
    original = original_of(port, attention)
    model = port(original, trap).set_train()
    return trainprobe.compare(record(fit_original, original), record(fit_port, model))


@pytest.mark.acceptance
@pytest.mark.parametrize(("port", "attention"), [(Llama, "eager"), (Llama, "sdpa"), (Gpt, "sdpa")])
def test_a_port_of_another_build_matches(port, attention, record):
    comparison = compared(record, port, attention=attention)
    assert comparison.verdict == "match", comparison.findings
    assert codes(comparison) == ["weights-unpaired"] * (port is Gpt)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("port", "trap", "module"),
    [(Llama, "epsilon", "blocks.1.ffn_norm"), (Llama, "theta", "blocks.1"), (Gpt, "gelu", "blocks.1.act")],
)
def test_a_trap_in_it_is_found(port, trap, module, record):
    comparison = compared(record, port, trap)
    assert place(comparison, "phase", "step", "module") == ("forward", 0, module), comparison.findings[0]
