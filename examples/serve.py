"""A small inference server with continuous batching, which marks its requests as docs/service.md describes.

trainprobe profile -o runs/serve --steps all examples/serve.py
"""

import collections
import dataclasses
import random

import torch

import trainprobe

WORDS, WIDTH, LONGEST, SLOTS = 512, 128, 128, 8


class Model(torch.nn.Module):
    """One layer of attention. Each running request has a slot in the KV cache."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(WORDS, WIDTH)
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.head = torch.nn.Linear(WIDTH, WORDS)
        self.cache = torch.zeros(2, SLOTS, LONGEST, WIDTH)

    def forward(self, tokens: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        query, key, value = self.qkv(x).chunk(3, -1)
        self.cache[:, slots[:, None], positions] = torch.stack([key, value])
        is_earlier = torch.arange(LONGEST) <= positions[..., None]
        inputs = (tensor[:, None] for tensor in (query, *self.cache[:, slots], is_earlier))  # one head
        x = x + torch.nn.functional.scaled_dot_product_attention(*inputs)[:, 0]
        return self.head(x).argmax(-1)


@dataclasses.dataclass
class Request:
    id: int
    tokens: list[int]
    final_length: int
    slot: int = -1


def extend(model: Model, batch: list[Request], new_tokens: list[list[int]]) -> None:
    """Feeds each request the tokens that the cache lacks, and appends the next one."""
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(new) for new in new_tokens], batch_first=True)
    cached = torch.tensor([len(request.tokens) - len(new) for request, new in zip(batch, new_tokens, strict=True)])
    slots = torch.tensor([request.slot for request in batch])
    chosen = model(tokens, slots, cached[:, None] + torch.arange(tokens.shape[1])).tolist()
    for request, new, row in zip(batch, new_tokens, chosen, strict=True):
        request.tokens.append(row[len(new) - 1])


def serve(model: Model, bursts: dict[int, list[Request]]) -> None:
    waiting: collections.deque[Request] = collections.deque()
    running: list[Request] = []
    free, turn = list(range(SLOTS)), 0
    while bursts or waiting or running:
        for request in bursts.pop(turn, []):
            trainprobe.mark(f"serve: arrive={request.id} tokens={len(request.tokens)}")
            waiting.append(request)
        if admitted := [waiting.popleft() for _ in range(min(len(waiting), len(free)))]:
            for request in admitted:
                request.slot = free.pop()
            with trainprobe.span(f"serve: prefill={[request.id for request in admitted]}"):
                extend(model, admitted, [list(request.tokens) for request in admitted])
            running += admitted
        if running:
            with trainprobe.span(f"serve: decode={[request.id for request in running]}"):
                extend(model, running, [request.tokens[-1:] for request in running])
        for request in [request for request in running if len(request.tokens) == request.final_length]:
            trainprobe.mark(f"serve: finish={request.id}")
            running.remove(request)
            free.append(request.slot)
        turn += 1


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is too small to gain from more
    model, draw = Model(), random.Random(0)
    bursts = collections.defaultdict(list)  # by the scheduler's turn, so that every run makes the same batches
    for number in range(24):
        prompt = draw.choices(range(WORDS), k=draw.randint(16, 96))
        bursts[number // 4 * 3].append(Request(number, prompt, len(prompt) + draw.randint(4, 12)))
    extend(model, [Request(-1, [0], 2, slot=0)], [[0]])  # profiling begins with the first forward pass
    serve(model, bursts)
    print("served 24 requests")


if __name__ == "__main__":
    main()
