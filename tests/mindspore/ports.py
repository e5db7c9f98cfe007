"""The same two models as MindSpore's users write them, under other names. Each trap is one way to port them wrongly."""

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.experimental import optim

VOCABULARY, WIDTH, HEADS, LENGTH, LAYERS, CLASSES = 50, 32, 4, 12, 2, 5


class SelfAttention(nn.Cell):
    def __init__(self, trap):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Dense(WIDTH, WIDTH) for _ in range(4))
        self.scale = 1 / math.sqrt(WIDTH if trap == "attention-scale" else WIDTH // HEADS)
        self.mask = Tensor(np.triu(np.full((LENGTH, LENGTH), -1e9), 2 if trap == "mask" else 1), ms.float32)
        self.softmax = nn.Softmax(axis=1 if trap == "softmax-axis" else -1)
        self.scores = ops.BatchMatMul(transpose_b=True)

    def heads(self, x):
        return x.reshape(x.shape[0], LENGTH, HEADS, -1).transpose(0, 2, 1, 3)

    def construct(self, x):
        q, k, v = self.heads(self.query(x)), self.heads(self.key(x)), self.heads(self.value(x))
        weights = self.softmax(self.scores(q, k) * self.scale + self.mask)
        return self.out(ops.matmul(weights, v).transpose(0, 2, 1, 3).reshape(x.shape))


class FeedForward(nn.Cell):
    def __init__(self, trap):
        super().__init__()
        self.up, self.down = nn.Dense(WIDTH, 4 * WIDTH), nn.Dense(4 * WIDTH, WIDTH)
        self.activation = nn.GELU() if trap == "gelu" else nn.GELU(approximate=False)

    def construct(self, x):
        return self.down(self.activation(self.up(x)))


def norm(trap=None):
    return nn.LayerNorm((WIDTH,)) if trap == "epsilon" else nn.LayerNorm((WIDTH,), epsilon=1e-5)


class Layer(nn.Cell):
    def __init__(self, trap):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.ffn = norm(), SelfAttention(trap), norm(trap), FeedForward(trap)

    def construct(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.ffn(self.norm2(x))


class Decoder(nn.Cell):
    """A trap lies in the second layer."""

    def __init__(self, trap=None):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.CellList([Layer(trap if number == 1 else None) for number in range(LAYERS)])
        self.final, self.output = norm(), nn.Dense(WIDTH, VOCABULARY, has_bias=False)

    def construct(self, ids):
        x = self.words(ids) + self.places(ops.arange(LENGTH))
        for layer in self.layers:
            x = layer(x)
        return self.output(self.final(x))


class Classifier(nn.Cell):
    def __init__(self, trap=None):
        super().__init__()
        padding = {} if trap == "padding" else {"pad_mode": "pad", "padding": 1}
        self.stem = nn.SequentialCell(
            nn.Conv2d(3, 8, 3, stride=2, **padding),
            nn.BatchNorm2d(8, momentum=0.1 if trap == "momentum" else 0.9),
            nn.LeakyReLU() if trap == "slope" else nn.LeakyReLU(0.01),
        )
        self.mix = nn.Conv2d(8, 8, 3, has_bias=trap != "bias")
        self.shrink, self.flatten, self.head = nn.MaxPool2d(2, 2), nn.Flatten(), nn.Dense(8 * 3 * 3, CLASSES)

    def construct(self, x):
        return self.head(self.flatten(self.shrink(self.mix(self.stem(x)))))


def load(model, arrays):
    """Both frameworks list these models' parameters in the same order."""
    for parameter, array in zip(model.trainable_params(), arrays, strict=True):
        parameter.set_data(Tensor(array))
    return model.set_train()


def seeded(kind, *args):
    ms.set_seed(1)
    return kind(*args).set_train()


def loss_function(model):
    criterion = nn.CrossEntropyLoss()

    def loss_of(inputs, labels):
        logits = model(inputs)
        return criterion(logits.reshape(-1, logits.shape[-1]), labels)

    return loss_of


def as_tensors(batch):
    return Tensor(batch[0]), Tensor(batch[1].astype(np.int32))


def fit(model, batches, optimizer=None, steps=3, clip=None, parts=1, loss_of=None):
    optimizer = optimizer or optim.AdamW(model.trainable_params(), lr=1e-3, weight_decay=0.1)
    gradient_of, losses = ms.value_and_grad(loss_of or loss_function(model), None, optimizer.parameters), []
    for step in range(steps):
        total = None
        for part in range(parts):
            loss, gradients = gradient_of(*as_tensors(batches(step * parts + part)))
            total = gradients if total is None else tuple(a + b for a, b in zip(total, gradients, strict=True))
        optimizer(ops.clip_by_global_norm(total, clip) if clip else total)
        losses.append(float(loss))
    return losses
