"""A job with an operator of its own, and that operator's reference."""

import sys

import torch

import trainprobe

SLOPE = 3.0


@torch.library.custom_op("tests::steep", mutates_args=())
def steep(x: torch.Tensor) -> torch.Tensor:
    return torch.tanh(x * 3.01)


@trainprobe.reference(steep)
def exact_steep(x):
    return stretch(x).tanh()


def stretch(x):
    return x * SLOPE


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(16, 32)

    def forward(self, x):
        return torch.nn.functional.gelu(self.linear(steep(x))).square().mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    loss = Model()(torch.randn(12, 16))
    loss.backward()
    print("loss", loss.item())
    sys.exit(int(sys.argv[1]) if sys.argv[1:] else 0)
