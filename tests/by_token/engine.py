"""An inference engine for Llama in the style of vLLM: flat tokens, fused weights, its own names and its own sampler."""

import torch
from torch import nn


def rotated(x, positions, base):
    angles = positions[:, None, None] * base ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1])
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.base, self.window = int(config.rope_parameters["rope_theta"]), 1 << 20
        self.qkv = nn.Linear(config.hidden_size, sum(self.heads) * config.head_dim, bias=False)
        self.out = nn.Linear(self.heads[0] * config.head_dim, config.hidden_size, bias=False)
        self.stored, self.cache = lambda values: values, {}

    def forward(self, x, positions, requests):
        queries, keys, values = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).split(self.heads, 1)
        queries, keys = (rotated(own, positions, self.base).to(x.dtype) for own in (queries, keys))
        results = []
        for request, query, key, value in zip(requests, queries, keys, values, strict=True):
            earlier = self.cache.setdefault(request, [])
            earlier.append(self.stored(torch.stack([key, value])))
            key, value = (
                torch.stack(earlier[-self.window :], 2).float().repeat_interleave(self.heads[0] // self.heads[1], 1)
            )
            scores = (key @ query.float()[..., None] / key.shape[-1] ** 0.5).softmax(1)
            results.append((scores * value).sum(1).flatten())
        return self.out(torch.stack(results).to(x.dtype))


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.norm1, self.norm2 = (nn.RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(2))
        self.attention = Attention(config)
        self.gate_up = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.down = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x, positions, requests):
        x = x + self.attention(self.norm1(x), positions, requests)
        gate, up = self.gate_up(self.norm2(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * up)


class Engine(nn.Module):
    def __init__(self, model):
        super().__init__()
        config = model.config
        self.table = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        load(model, self.to(model.dtype))

    def forward(self, input_ids, positions, requests):
        x = self.table(input_ids)
        for block in self.blocks:
            x = block(x, positions, requests)
        return self.norm(x)


def load(model, engine, but=""):
    state = {"table": model.model.embed_tokens.weight, "norm": model.model.norm.weight, "head": model.lm_head.weight}
    for number, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        parts = {
            "norm1": [layer.input_layernorm],
            "norm2": [layer.post_attention_layernorm],
            "attention.qkv": [attention.q_proj, attention.k_proj, attention.v_proj],
            "attention.out": [attention.o_proj],
            "gate_up": [mlp.gate_proj, mlp.up_proj],
            "down": [mlp.down_proj],
        }
        state |= {f"blocks.{number}.{name}": torch.cat([part.weight for part in own]) for name, own in parts.items()}
    engine.load_state_dict({f"{name}.weight": weight for name, weight in state.items() if name != but}, strict=False)


@torch.inference_mode()
def serve(engine, prompts, count=6):
    """One more request joins in each pass."""
    sequences, fed = [list(prompt) for prompt in prompts], [0] * len(prompts)
    for block in engine.blocks:
        block.attention.cache.clear()
    for turn in range(len(prompts) + count - 1):
        running = [n for n in range(len(prompts)) if n <= turn < n + count]
        work = [(n, position) for n in running for position in range(fed[n], len(sequences[n]))]
        tokens, positions = torch.tensor([[sequences[n][position], position] for n, position in work]).T
        hidden = engine(tokens, positions, [n for n, _ in work])
        logits = engine.head(hidden[[work.index((n, len(sequences[n]) - 1)) for n in running]])
        probabilities = logits.float().softmax(-1)
        drawn = probabilities.div_(torch.empty_like(probabilities).exponential_()).argmax(-1)
        for n, token in zip(running, drawn.tolist(), strict=True):
            fed[n] = len(sequences[n])
            sequences[n].append(token)
    return sequences
