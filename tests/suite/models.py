"""Tiny models of each architecture, and batches for them."""

import torch
import transformers as tf

VOCABULARY, LENGTH, BATCH = 211, 24, 4
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_cache": False,
}


def _config(name, dropout):
    if name == "llama":
        return tf.AutoModelForCausalLM, tf.LlamaConfig(**_DECODER, attention_dropout=dropout)
    if name == "mixtral":
        return tf.AutoModelForCausalLM, tf.MixtralConfig(**_DECODER, num_local_experts=4)
    if name == "gpt2":
        drops = {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": dropout}
        sizes = {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
        return tf.AutoModelForCausalLM, tf.GPT2Config(**sizes, **drops, use_cache=False)
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    if name == "bert":
        return tf.AutoModelForMaskedLM, tf.BertConfig(vocab_size=VOCABULARY, **sizes, **drops)
    if name == "vit":
        config = tf.ViTConfig(image_size=32, patch_size=8, num_labels=10, **sizes, **drops)
        return tf.AutoModelForImageClassification, config
    if name == "t5":
        sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
        config = tf.T5Config(vocab_size=VOCABULARY, **sizes, dropout_rate=dropout, decoder_start_token_id=0)
        return tf.AutoModelForSeq2SeqLM, config
    if name == "resnet":
        config = tf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=10)
        return tf.AutoModelForImageClassification, config
    assert name == "convnext"
    config = tf.ConvNextConfig(
        num_stages=2, hidden_sizes=[24, 48], depths=[1, 1], num_labels=10, layer_scale_init_value=0.5
    )
    return tf.AutoModelForImageClassification, config


def build(name, *, attention="sdpa", dropout=0.0, seed=0):
    tf.logging.set_verbosity_error()
    torch.manual_seed(seed)
    auto, config = _config(name, dropout)
    options = {} if name in ("resnet", "convnext") else {"attn_implementation": attention}
    if name == "mixtral":
        options["experts_implementation"] = "eager"
    return auto.from_config(config, **options).train()


def batch(name, seed):
    generator = torch.Generator().manual_seed(seed)
    if name in ("resnet", "convnext", "vit"):
        pixels = torch.randn(BATCH, 3, 32, 32, generator=generator)
        return {"pixel_values": pixels, "labels": torch.randint(10, (BATCH,), generator=generator)}
    # Skewed like text, so that some rows of the embedding are used often and most never.
    tokens = (torch.rand(BATCH, LENGTH, generator=generator) ** 3 * (VOCABULARY - 1)).long() + 1
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 3], [LENGTH], [LENGTH - 9]])).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
