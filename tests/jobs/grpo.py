"""Three steps of TRL's `GRPOTrainer` on a tiny model.

Its arguments: a fault (`reference`, `decoding`) or `lora`, a seed, and settings as JSON.
"""

import json
import sys
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

fault, seed = sys.argv[1], int((sys.argv[2:] or [0])[0])
WORDS = ["<pad>", "<end>", *(f"w{number}" for number in range(62))]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>", padding_side="left")


def even_words(completions, **_):
    return [float(sum(word[-1] in "02468" for word in text.split())) for text in completions]


def break_late_decoding(attention):
    """A softmax kernel that is wrong for one new token against a cache of more than eleven."""
    inside, right = [], torch.library.get_kernel("aten::_softmax", "CPU")
    attention.register_forward_pre_hook(lambda *_: inside.append(True))
    attention.register_forward_hook(lambda *_: inside.clear())

    def softmax(keys, scores, *others):
        is_wrong = inside and scores.shape[2] == 1 and scores.shape[3] > 11
        return right.call_boxed(keys, scores * 0.5 if is_wrong else scores, *others)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_softmax", softmax, "CPU", with_keyset=True)
    return library


with tempfile.TemporaryDirectory() as folder:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    LlamaForCausalLM(LlamaConfig(initializer_range=0.1, **sizes, **tokens)).save_pretrained(f"{folder}/model")
    arguments = GRPOConfig(
        folder,
        seed=42 + seed,
        max_steps=3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_generations=4,
        max_completion_length=10,
        beta=0.04,
        learning_rate=1e-3,
        model_init_kwargs={"attn_implementation": "eager"},
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        **{"bf16": False} | json.loads((sys.argv[3:] or ["{}"])[0]),
    )
    prompts = Dataset.from_dict({"prompt": [" ".join(WORDS[2 + number : 7 + number]) for number in range(16)]})
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False) if fault == "lora" else None
    trainer = GRPOTrainer(
        f"{folder}/model", even_words, arguments, prompts, processing_class=tokenizer(), peft_config=lora
    )
    if fault == "reference":
        trainer.ref_model.model.layers[1].self_attn.scaling *= 1.1
    if fault == "decoding":
        kernel = break_late_decoding(trainer.model.model.layers[1].self_attn)
    trainer.train()
    print("weights", sum(weight.double().sum().item() for weight in trainer.model.parameters()).hex())
