"""The benchmarks of the ports: a transformer and a convolutional network, as PyTorch's users write them."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, HEADS, LENGTH, LAYERS, CLASSES = 50, 32, 4, 12, 2, 5


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused = fused
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.register_buffer("future", torch.ones(LENGTH, LENGTH).triu(1).bool(), persistent=False)

    def forward(self, x):
        q, k, v = (
            f(x).view(len(x), LENGTH, HEADS, -1).transpose(1, 2) for f in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.transpose(-1, -2) / math.sqrt(WIDTH // HEADS)
            mixed = scores.masked_fill(self.future, -1e9).softmax(-1) @ v
        return self.o_proj(mixed.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(WIDTH), Attention(fused), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Transformer(nn.Module):
    def __init__(self, fused=False):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.h = nn.ModuleList(Block(fused) for _ in range(LAYERS))
        self.ln_f, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.wte(tokens) + self.wpe(torch.arange(LENGTH))
        for block in self.h:
            x = block(x)
        return self.lm_head(self.ln_f(x))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 8, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(8)
        self.act, self.conv2, self.pool = nn.LeakyReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.MaxPool2d(2)
        self.fc = nn.Linear(8 * 3 * 3, CLASSES)

    def forward(self, images):
        return self.fc(self.pool(self.conv2(self.act(self.bn1(self.conv1(images))))).flatten(1))


def tokens(step):
    drawn = np.random.default_rng(step).integers(0, VOCABULARY, (4, LENGTH + 1))
    return drawn[:, :-1].copy(), drawn[:, 1:].reshape(-1)


def images(step):
    generator = np.random.default_rng(step)
    return generator.normal(size=(6, 3, 12, 12)).astype(np.float32), generator.integers(0, CLASSES, 6)


def build(kind, *args, seed=0):
    torch.manual_seed(seed)
    return kind(*args)


def fit(model, batches, optimizer=None, steps=3, clip=None, parts=1):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)
    criterion, losses = nn.CrossEntropyLoss(), []
    for step in range(steps):
        for part in range(parts):
            inputs, labels = map(torch.from_numpy, batches(step * parts + part))
            logits = model(inputs)
            loss = criterion(logits.view(-1, logits.shape[-1]), labels)
            loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
