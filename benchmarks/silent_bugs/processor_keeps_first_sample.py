"""huggingface/transformers#34204. Pixtral's processor read a flat list of images as the images of one sample, and
zipped that with the prompts. Only the first prompt of each batch survives. A stand-in processor feeds a small
captioning model.
"""

import os
import sys

import torch
import torch.nn.functional as F
from samples import sentence
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

BAD = {"good": False, "bad": True}[sys.argv[1]]
STEPS = int(os.environ.get("STEPS", 40))


def process(samples):
    pictures, texts = zip(*samples, strict=True)
    per_sample = [list(pictures)] if BAD else [[picture] for picture in pictures]
    rows = [(own[0], text) for own, text in zip(per_sample, texts, strict=False)]
    return torch.stack([row[0] for row in rows]), pad_sequence([row[1] for row in rows], batch_first=True)


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision, self.embed, self.head = nn.Linear(64, 32), nn.Embedding(64, 32), nn.Linear(32, 64)

    def forward(self, pictures, ids):
        return self.head(F.gelu(self.embed(ids) + self.vision(pictures.flatten(1))[:, None]))


torch.manual_seed(0)
data = [(torch.randn(1, 8, 8), sentence(length)) for length in torch.randint(8, 17, (8 * STEPS,)).tolist()]
loader = DataLoader(data, batch_size=8, collate_fn=process)
model = Captioner()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for pictures, ids in loader:
    loss = F.cross_entropy(model(pictures, ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("last loss", loss.item(), "samples in a batch of 8:", len(ids))
