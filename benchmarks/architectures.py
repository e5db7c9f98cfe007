"""Tiny models of many architectures from transformers, diffusers and timm, with a batch for each."""

import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F

# timm imports torchvision, whose compiled operators load only beside the PyTorch that it was built for.
if importlib.util.find_spec("torchvision") and torch.__version__.endswith("+cpu"):
    _SCHEMAS = torch.library.Library("torchvision", "FRAGMENT")
    for _name in ("nms", "qnms"):
        _SCHEMAS.define(f"{_name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

import transformers as tf

VOCABULARY = 211
Loss = Callable[[torch.nn.Module, torch.Generator, torch.dtype], torch.Tensor]
Built = tuple[torch.nn.Module, Loss]
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
_TEXT = {**_SIZES, "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = {**_TEXT, "num_key_value_heads": 2, "head_dim": 16}
_VISION = {**_SIZES, "image_size": 32, "patch_size": 8}
_TWO_STACKS = {
    **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in
       (("layers", 1), ("attention_heads", 4), ("ffn_dim", 96))},
    "d_model": 64, "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "decoder_start_token_id": 1,
}  # fmt: skip
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}


def _tokens(generator: torch.Generator, length: int = 24) -> torch.Tensor:
    return (torch.rand(2, length, generator=generator) ** 3 * (VOCABULARY - 12)).long() + 3


def _noise(generator: torch.Generator, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=generator).to(dtype)


def _text_loss(model: torch.nn.Module, generator: torch.Generator, dtype: torch.dtype) -> torch.Tensor:
    tokens = _tokens(generator)
    return model(input_ids=tokens, labels=tokens).loss


def _text(kind: str, auto: str = "CausalLM", attention: str = "eager", **settings: object) -> Callable[[], Built]:
    def build() -> Built:
        config = tf.AutoConfig.for_model(kind, **{"initializer_range": 0.06, "use_cache": False, **settings})
        chosen = {"attn_implementation": attention, "experts_implementation": "eager"}
        return getattr(tf, f"AutoModelFor{auto}").from_config(config, **chosen), _text_loss

    return build


def _llava() -> Built:
    towers = tf.CLIPVisionConfig(**_VISION), tf.MistralConfig(**_GROUPED, use_cache=False)
    config = tf.LlavaConfig(vision_config=towers[0], text_config=towers[1], image_token_index=VOCABULARY - 1)

    def loss(model: torch.nn.Module, generator: torch.Generator, dtype: torch.dtype) -> torch.Tensor:
        tokens = _tokens(generator, 32).index_fill(1, torch.arange(16), VOCABULARY - 1)
        return model(input_ids=tokens, pixel_values=_noise(generator, dtype, 2, 3, 32, 32), labels=tokens).loss

    return tf.LlavaForConditionalGeneration(config), loss


def _contrastive(kind: str) -> Callable[[], Built]:
    def loss(model: torch.nn.Module, generator: torch.Generator, dtype: torch.dtype) -> torch.Tensor:
        tokens = torch.cat([_tokens(generator, 12), _tokens(generator, 12)])
        return model(input_ids=tokens, pixel_values=_noise(generator, dtype, 4, 3, 32, 32), return_loss=True).loss

    return lambda: (
        tf.AutoModel.from_config(tf.AutoConfig.for_model(kind, text_config=_TEXT, vision_config=_VISION)),
        loss,
    )


def _transcriber(kind: str, shape: tuple[int, ...], **settings: object) -> Callable[[], Built]:
    def loss(model: torch.nn.Module, generator: torch.Generator, dtype: torch.dtype) -> torch.Tensor:
        return model(input_features=_noise(generator, dtype, *shape), labels=_tokens(generator, 12)).loss

    config = tf.AutoConfig.for_model(kind, **_TWO_STACKS, use_cache=False, **settings)
    return lambda: (tf.AutoModelForSpeechSeq2Seq.from_config(config), loss)


def _waveform(kind: str, **settings: object) -> Callable[[], Built]:
    def loss(model: torch.nn.Module, generator: torch.Generator, dtype: torch.dtype) -> torch.Tensor:
        return model(input_values=_noise(generator, dtype, 2, 400), labels=_tokens(generator, 6)).loss

    front = {"conv_dim": (32, 32), "conv_stride": (4, 3), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 16}
    fixed = {"mask_time_prob": 0.0, "layerdrop": 0.0, "num_conv_pos_embedding_groups": 4}
    config = tf.AutoConfig.for_model(kind, **_TEXT, **front, **fixed, **settings)
    return lambda: (tf.AutoModelForCTC.from_config(config), loss)


def _diffusion(kind: str, inputs: Callable[..., dict], **settings: object) -> Callable[[], Built]:
    def loss(model: torch.nn.Module, generator: torch.Generator, dtype: torch.dtype) -> torch.Tensor:
        result = model(**inputs(lambda *shape: _noise(generator, dtype, *shape))).sample
        return F.mse_loss(result.float(), _noise(generator, torch.float32, *result.shape))

    def build() -> Built:
        import diffusers

        return getattr(diffusers, kind)(**settings), loss

    return build


def _timm(kind: str, size: int = 64, **settings: object) -> Callable[[], Built]:
    def loss(model: torch.nn.Module, generator: torch.Generator, dtype: torch.dtype) -> torch.Tensor:
        logits = model(_noise(generator, dtype, 4, 3, size, size))
        return F.cross_entropy(logits.float(), torch.randint(10, (4,), generator=generator))

    def build() -> Built:
        import timm

        return timm.create_model(kind, num_classes=10, **settings), loss

    return build


_TIMES = torch.tensor([30, 700])
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
# The rules were tuned with these in view.
SEEN = {
    "gemma2": _text("gemma2", **_GROUPED, sliding_window=8, query_pre_attn_scalar=16),
    "phi3": _text("phi3", attention="sdpa", **_TEXT),
    "gpt_neox": _text("gpt_neox", **_TEXT),
    "olmo2": _text("olmo2", attention="sdpa", **_GROUPED),
    "bloom": _text("bloom", vocab_size=VOCABULARY, hidden_size=64, n_layer=2, n_head=4),
    "deberta": _text("deberta-v2", "MaskedLM", **_TEXT, relative_attention=True, pos_att_type=["c2p", "p2c"]),
    "qwen3_moe": _text("qwen3_moe", **_GROUPED, **_EXPERTS, num_experts=4),
    "deepseek_v3": _text(
        "deepseek_v3", **_TEXT, **_EXPERTS, num_key_value_heads=4, n_routed_experts=4, n_group=1, topk_group=1,
        first_k_dense_replace=1, q_lora_rank=32, kv_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=16,
    ),
    "qwen3_next": _text(
        "qwen3_next", **_GROUPED, layer_types=["linear_attention", "full_attention"], mlp_only_layers=[0, 1],
        linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4,
    ),
    "mamba": _text("mamba", vocab_size=VOCABULARY, hidden_size=64, num_hidden_layers=2, state_size=8),
    "mamba2": _text(
        "mamba2", vocab_size=VOCABULARY, hidden_size=64, num_hidden_layers=2, num_heads=8, head_dim=16, state_size=16,
        n_groups=1, chunk_size=16,
    ),
    "llava": _llava,
    "clip": _contrastive("clip"),
    "whisper": _transcriber("whisper", (2, 16, 48), num_mel_bins=16, max_source_positions=24, max_target_positions=24),
    "wav2vec2": _waveform("wav2vec2"),
    "bart": _text("bart", "Seq2SeqLM", "sdpa", **_TWO_STACKS),
    "unet": _diffusion(
        "UNet2DModel", lambda noise: {"sample": noise(2, 3, 16, 16), "timestep": _TIMES}, block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1, norm_num_groups=4,
    ),
    "dit": _diffusion(
        "DiTTransformer2DModel",
        lambda noise: {"hidden_states": noise(2, 4, 8, 8), "timestep": _TIMES, "class_labels": torch.tensor([1, 5])},
        num_attention_heads=4, attention_head_dim=16, num_layers=2, sample_size=8,
    ),
    "swin": _timm(
        "swin_tiny_patch4_window7_224", 32, img_size=32, window_size=4, embed_dim=24, depths=(2, 2), num_heads=(2, 4),
        drop_path_rate=0.0,
    ),
    "efficientnet": _timm("test_efficientnet"),
}  # fmt: skip
# These were first compared when the rules were finished.
UNSEEN = {
    "gemma3": _text("gemma3_text", attention="sdpa", **_GROUPED, sliding_window=8),
    "cohere": _text("cohere", **_TEXT, use_qk_norm=True),
    "modernbert": _text("modernbert", "MaskedLM", **_TEXT, cls_token_id=1, sep_token_id=2, local_attention=8),
    "gpt_oss": _text("gpt_oss", **_GROUPED, num_local_experts=4, num_experts_per_tok=2, sliding_window=8),
    "rwkv": _text("rwkv", vocab_size=VOCABULARY, hidden_size=64, num_hidden_layers=2, context_length=32),
    "bamba": _text("bamba", **_GROUPED, **_MAMBA, attn_layer_indices=[1]),
    "siglip": _contrastive("siglip"),
    "speech_to_text": _transcriber("speech_to_text", (2, 48, 16), input_feat_per_channel=16, conv_channels=32),
    "umt5": _text(
        "umt5", "Seq2SeqLM", vocab_size=VOCABULARY, d_model=64, d_kv=16, d_ff=96, num_layers=2, num_heads=4,
    ),
    "vae": _diffusion(
        "AutoencoderKL", lambda noise: {"sample": noise(2, 3, 16, 16)}, block_out_channels=(16, 32), norm_num_groups=4,
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2,
    ),
    "nfnet": _timm("test_nfnet"),
}  # fmt: skip
