"""A small RL loop on transformers' models, whose generation and training pass can each be replaced."""

import copy
import dataclasses
from collections.abc import Callable

import torch
import transformers

VOCABULARY, PAD, END = 199, 0, 1
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}


def model_of(kind="llama", dtype=torch.float32, attention="sdpa", layers=2, seed=0, **settings):
    torch.manual_seed(seed)
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": None}
    settings = {"num_hidden_layers": layers, "initializer_range": 0.1, **_SIZES, **tokens, **settings}
    config = transformers.AutoConfig.for_model(kind, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(dtype)


def experts(dtype=torch.float32, **settings):
    return model_of("qwen3_moe", dtype, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32, **settings)


def prompts_of(step, lengths=(5, 9, 7, 9)):
    generator = torch.Generator().manual_seed(step)
    return [torch.randint(2, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def padded(sequences, side):
    width = max(map(len, sequences))
    fill = [[PAD] * (width - len(own)) for own in sequences]
    rows = [(pad + own if side == "left" else own + pad) for pad, own in zip(fill, sequences, strict=True)]
    lengths, columns = torch.tensor([[len(own)] for own in sequences]), torch.arange(width)
    return torch.tensor(rows), (columns >= width - lengths if side == "left" else columns < lengths).long()


def generate(model, prompts, count=8, **settings):
    ids, mask = padded(prompts, "left")
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": count, "pad_token_id": PAD} | settings
    rows = model.generate(ids, attention_mask=mask, **settings)[:, ids.shape[1] :].tolist()
    return [own + (row[: row.index(END) + 1] if END in row else row) for own, row in zip(prompts, rows, strict=True)]


def continuous(model, prompts, count=8, batch_tokens=12, **settings):
    """So few tokens in a batch that prompts are cut up, and share their passes with decoding."""
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": count, "eos_token_id": END} | settings
    config = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=batch_tokens)
    results = model.generate_batch(prompts, transformers.GenerationConfig(**settings), config, progress_bar=False)
    return [own.prompt_ids + own.generated_tokens for own in results.values()]


def right_padded(model, sequences):
    ids, mask = padded(sequences, "right")
    return ids, model(ids, attention_mask=mask, use_cache=False).logits


def left_padded(model, sequences):
    """Without positions, as TRL does it."""
    ids, mask = padded(sequences, "left")
    return ids, model(ids, attention_mask=mask, use_cache=False).logits


def packed(model, sequences, **arguments):
    ids = torch.tensor([[token for own in sequences for token in own]])
    positions = torch.cat([torch.arange(len(own)) for own in sequences])[None]
    return ids, model(ids, **{"position_ids": positions, "use_cache": False} | arguments).logits


def loss_of(ids, logits, temperature=1.0):
    logits = logits[:, :-1].float()
    scores = (logits if temperature == 1 else logits / temperature).log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    return -(scores * (ids[:, 1:] % 2)).mean()


def send_weights(model, engine):
    engine.load_state_dict(model.state_dict())


@dataclasses.dataclass
class Job:
    """With an `engine`, a copy of the model generates. The function gets that copy, and returns the one to use."""

    model: torch.nn.Module
    generate: Callable = generate
    score: Callable = right_padded
    engine: Callable | None = None
    synchronise: Callable = send_weights
    prompts: Callable = prompts_of
    temperature: float = 1.0
    steps: int = 1
    updates: int = 1  # for each batch
    rate: float = 1e-3

    def __call__(self):
        """Returns the losses."""
        model, losses = self.model, []
        engine = self.engine(copy.deepcopy(model)).requires_grad_(False) if self.engine else model
        optimizer = torch.optim.Adam(model.parameters(), self.rate)
        torch.manual_seed(1)
        for step in range(self.steps):
            if step and engine is not model:
                self.synchronise(model, engine)
            sequences = self.generate(engine.eval(), self.prompts(step))
            for part in range(self.updates):
                loss = loss_of(*self.score(model.train(), sequences[::-1][part :: self.updates]), self.temperature)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.item())
        return losses
