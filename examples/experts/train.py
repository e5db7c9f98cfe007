"""Trains a small mixture of experts in bfloat16, with dropout, on the text of Python's language reference."""

import argparse
import pydoc_data.topics

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, LAYERS, EXPERTS, LENGTH, BATCH = 64, 4, 3, 8, 48, 4


class Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH**0.5)

    def shares(self, scores: torch.Tensor) -> torch.Tensor:
        return scores / scores.sum(-1, keepdim=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, 1)
        scores, chosen = self.router(tokens).softmax(-1).topk(2)
        shares, total = self.shares(scores), torch.zeros_like(tokens)
        for expert in range(EXPERTS):
            rows, places = torch.where(chosen == expert)
            results = F.silu(tokens[rows] @ self.up[expert]) @ self.down[expert]
            total = total.index_add(0, rows, results * shares[rows, places, None])
        return total.view_as(x)


class Layer(nn.Module):
    def __init__(self, parts: tuple[type[nn.Module], ...]) -> None:
        super().__init__()
        norm, attention, experts = parts
        self.attention_norm, self.attention = norm(), attention()
        self.experts_norm, self.experts = norm(), experts()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + F.dropout(self.attention(self.attention_norm(x)), 0.1)
        return x + F.dropout(self.experts(self.experts_norm(x)), 0.1)


class Model(nn.Module):
    def __init__(self, parts: tuple[type[nn.Module], ...]) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        self.layers = nn.Sequential(*(Layer(parts) for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, 256, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.bytes(tokens)))


def train(*parts: type[nn.Module]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    torch.manual_seed(parser.parse_args().seed)
    text = torch.tensor(list(" ".join(pydoc_data.topics.topics.values()).encode()))
    model = Model(parts).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(21):
        windows = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        loss = F.cross_entropy(model(windows[:, :-1]).float().flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step:2}  loss {loss.item():.4f}")


if __name__ == "__main__":
    train(Norm, Attention, Experts)
