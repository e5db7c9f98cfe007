"""An RL job on DDP. On the rank that the argument names, the engine has another attention scale."""

import sys
import time

import torch
from torch.nn.parallel import DistributedDataParallel

from tests.by_token import jobs

torch.distributed.init_process_group("gloo")
rank, model, engine = torch.distributed.get_rank(), jobs.model_of(), jobs.model_of().eval()
if str(rank) == sys.argv[1]:
    engine.model.layers[1].self_attn.scaling = 0.2
wrapped, optimizer = DistributedDataParallel(model), torch.optim.Adam(model.parameters())
for step in range(2):
    jobs.send_weights(model, engine)
    jobs.loss_of(*jobs.packed(wrapped, jobs.generate(engine, jobs.prompts_of(2 * step + rank)))).backward()
    optimizer.step()
    optimizer.zero_grad()
torch.distributed.destroy_process_group()
time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
