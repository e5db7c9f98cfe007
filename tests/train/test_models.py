"""The decoder and its training, against transformers."""

import copy
import json
import re

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from tests.runs import cli
from tests.train.configs import LLAMA, MODELS, SOURCE, parallel, tiny
from tests.train.ranks import figures, train
from tests.train.test_data import batches_of, steps
from trainprobe import Trainer, TrainprobeError, devices
from trainprobe.store.checkpoint import whole
from trainprobe.train.checkpoints import huggingface
from trainprobe.train.checkpoints.start import choose_start
from trainprobe.train.config.loading import Settings
from trainprobe.train.config.model import Model
from trainprobe.train.data.batches import IGNORED
from trainprobe.train.plan import read_config
from trainprobe.train.pytorch.decoder import Decoder
from trainprobe.train.pytorch.loss import SummedLoss
from trainprobe.train.weights import RandomWeights, weight_shapes

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = MODELS | {
    "llama3": LLAMA | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 12}, "rope_theta": 20},
    "linear": LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "yarn": LLAMA | {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}},
    "untruncated": MODELS["qwen3"]
    | {"rope_scaling": YARN | {"truncate": False, "attention_factor": 1.3, "beta_fast": 8}},
    "sparser": MODELS["moe"] | {"decoder_sparse_step": 2, "norm_topk_prob": False, "mlp_only_layers": []},
}


def saved_by_transformers(folder, name, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(VARIANTS[name]) | changes)
    model = transformers.AutoModelForCausalLM.from_config(settings)
    for parameter in model.state_dict().values():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size="40KB")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def loading(config, location):
    return {key: value for key, value in config.items() if key != "model"} | {
        "checkpoint": {"load_path": str(location)}
    }


def decoder_of(config):
    settings = read_config(Settings(config, {}))
    weights, decoder = choose_start(settings).weights, Decoder(settings.model, range(settings.model.num_hidden_layers))
    tensors = dict([*decoder.named_parameters(), *decoder.named_buffers()])
    assert {name: tuple(p.shape) for name, p in tensors.items()} == weight_shapes(settings.model)
    for name, parameter in tensors.items():
        parameter.data = parameter.data.copy_(torch.from_numpy(weights.read(name, whole(parameter.shape))))
    return decoder


@torch.no_grad()
def logit_error(decoder, theirs, tokens):
    return (decoder(tokens, torch.arange(tokens.shape[1])[None]) - theirs(tokens).logits).abs().max().item()


@pytest.mark.parametrize("name", VARIANTS)
def test_a_model_from_transformers_gives_its_logits(config, tmp_path, name):
    theirs = saved_by_transformers(
        tmp_path / "model", name, torch.bfloat16 if name in ("qwen3", "moe") else torch.float32
    )
    assert logit_error(decoder_of(loading(config, tmp_path / "model")), theirs, torch.randint(101, (2, 30))) < 1e-5


@pytest.mark.parametrize("name", ["tied", "moe"])
def test_training_follows_a_plain_loop_on_the_model_of_transformers(config, tmp_path, name):
    theirs = saved_by_transformers(tmp_path / "model", name)
    config = loading(config, tmp_path / "model")
    batches, history = steps(batches_of(config), 10), Trainer(config).train()
    groups = [
        {"params": [p for p in theirs.parameters() if (p.ndim > 1) == bool(d)], "weight_decay": d} for d in (0.1, 0)
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95))
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 10)
    for batch, step in zip(batches, history, strict=True):
        tokens, labels, mask = (torch.from_numpy(batch[name]) for name in ("input_ids", "labels", "loss_mask"))
        output = theirs(tokens, output_router_logits=name == "moe")
        mean, balance = torch.nn.functional.cross_entropy(output.logits[mask], labels[mask]), torch.zeros(())
        if name == "moe":
            of_sequences = [rows for layer in output.router_logits for rows in layer.chunk(len(tokens))]
            balance = torch.stack([load_balancing_loss_func((rows,), 4, 2) for rows in of_sequences]).mean()
        (mean + 0.05 * balance).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        expected = [mean.item(), norm.item(), schedule.get_last_lr()[0], balance.item()]
        assert [step.loss, step.grad_norm, step.learning_rate, step.balance_loss or 0] == pytest.approx(
            expected, rel=1e-5
        )
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@pytest.mark.parametrize("name", ["deepseek", "moonlight"])
def test_deepseeks_gradients_are_those_of_transformers(config, tmp_path, name):
    theirs = saved_by_transformers(tmp_path / "model", name, router_aux_loss_coef=0, num_nextn_predict_layers=0)
    ours, tokens = decoder_of(loading(config, tmp_path / "model")), torch.randint(101, (3, 31))
    (ours(tokens[:, :-1], torch.arange(30)[None], labels=tokens[:, 1:]) / 90).backward()
    theirs(tokens, labels=tokens).loss.backward()
    found = {name: weight.grad for name, weight in ours.named_parameters()}
    for name in [name for name in found if name.endswith("experts.gate_proj")]:
        halves = found.pop(name), found.pop(name.replace("gate_proj", "up_proj"))
        found[name.replace("gate_proj", "gate_up_proj")] = torch.cat(halves, 1)
    assert found.keys() == dict(theirs.named_parameters()).keys()
    for name, weight in theirs.named_parameters():
        assert (found[name] - weight.grad).norm() < 1e-5 * weight.grad.norm(), name


def test_deepseek_trains_as_its_report_describes(config, tmp_path):
    """A plain loop on transformers' layers, with the prediction layer, the balancing loss and the routers' bias."""
    config = tiny(config["train_dataset"]["dataloader"]["config"]["data_path"][1], tmp_path / "out", "deepseek")
    config["model"]["num_hidden_layers"] = 2
    Trainer(config, overrides={"training.steps": 1}).train()  # its rate is 0, so it moves only the biases
    assert cli("export", tmp_path / "out", "-o", tmp_path / "model")[0] == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", num_hidden_layers=3)
    stored = safetensors.torch.load_file(tmp_path / "model/model.safetensors")
    own = {name: stored[f"model.layers.2.{name}.weight"] for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")}
    weights = [*theirs.parameters(), *(weight.requires_grad_() for weight in own.values())]
    optimizer = torch.optim.AdamW(
        [{"params": [w for w in weights if (w.ndim > 1) == bool(d)], "weight_decay": d} for d in (0.1, 0)],
        betas=(0.9, 0.95),
    )
    routed, body = {}, theirs.model
    for layer in body.layers[1:]:
        layer.mlp.gate.register_forward_hook(lambda gate, _, results: routed.update({gate: results}))

    def norm(x, name):
        return F.rms_norm(x, [24], own[name], 1e-6)

    config = loading(config, tmp_path / "model") | {"output_dir": str(tmp_path / "again")}
    for batch, step in zip(steps(batches_of(config), 10), Trainer(config).train(), strict=True):
        tokens, labels, mask = (torch.from_numpy(batch[name]) for name in ("input_ids", "labels", "loss_mask"))
        x = body.embed_tokens(tokens)
        turn = body.rotary_emb(x, torch.arange(16)[None])
        x = body.norm(body.layers[1](body.layers[0](x, position_embeddings=turn), position_embeddings=turn))
        loss = F.cross_entropy(theirs.lm_head(x)[mask], labels[mask])
        joined = torch.cat([norm(body.embed_tokens(F.pad(tokens[:, 1:], (0, 1))), "enorm"), norm(x, "hnorm")], -1)
        x = norm(body.layers[2](F.linear(joined, own["eh_proj"]), position_embeddings=turn), "shared_head.norm")
        later = F.cross_entropy(theirs.lm_head(x)[:, :-1][mask[:, 1:]], labels[:, 1:][mask[:, 1:]])
        balance = 0
        for gate, (logits, _, chosen) in routed.items():
            shares = F.normalize(logits.sigmoid(), 1, -1).view(-1, 16, 8)
            frequencies = F.one_hot(shares.topk(3).indices, 8).sum((1, 2)) * 8 / (3 * 16)
            balance = balance + (frequencies * shares.mean(1)).sum(-1).mean()
            load = chosen.flatten().bincount(minlength=8).float()
            gate.e_score_correction_bias += 0.01 * (load.mean() - load).sign()
        (loss + 0.3 * later + 0.02 * balance).backward()
        expected = [loss, later, balance / 2, torch.nn.utils.clip_grad_norm_(weights, 1.0)]
        found = [step.loss, step.mtp_loss, step.balance_loss, step.grad_norm]
        assert found == pytest.approx([value.item() for value in expected], rel=1e-5)
        for group in optimizer.param_groups:
            group["lr"] = step.learning_rate
        optimizer.step()
        optimizer.zero_grad()


def test_the_grouped_product_gives_the_steps_of_the_loop(corpus, tmp_path, monkeypatch):
    def run(name):
        return Trainer(tiny(corpus, tmp_path / name, "deepseek"), overrides={"training.steps": 3}).train()

    expected, calls, real = run("loop"), [], F.grouped_mm
    monkeypatch.setattr(type(devices.CPU), "has_grouped_mm", lambda *_: True)
    monkeypatch.setattr(F, "grouped_mm", lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs))
    assert np.allclose(figures(run("grouped")), figures(expected), 1e-5, 0) and calls


@pytest.mark.parametrize(
    ("name", "world", "layout"),
    [
        ("moe", 4, "tp=2 ep=2"),
        ("tied", 2, "pp=2"),
        ("llama3", 1, ""),
        ("deepseek", 2, "pp=2"),
        ("moonlight", 2, "tp=2"),
    ],
)
@pytest.mark.sampled(3)
def test_a_model_comes_back_unchanged_through_a_layout(config, tmp_path, monkeypatch, name, world, layout):
    theirs = saved_by_transformers(tmp_path / "model", name)
    still = " model.moe_router_enable_expert_bias=false" * ("n_group" in VARIANTS[name])
    train(loading(config, tmp_path / "model"), world, parallel(f"{layout} training.steps=1{still}"))  # its rate is 0
    monkeypatch.setattr(huggingface, "_FILE_BYTES", 30_000 if world > 1 else 1 << 30)
    assert cli("export", tmp_path / "out", "-o", tmp_path / "exported")[0] == 0
    back, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported", output_loading_info=True)
    assert all(re.match(r"model\.layers\.[45]\.", key) for key in report.pop("unexpected_keys"))  # prediction layers
    assert not any(report.values())
    tokens = torch.randint(101, (2, 16))
    assert torch.equal(back(tokens).logits, theirs(tokens).logits)
    assert (tmp_path / "exported/model.safetensors.index.json").exists() == (world > 1)


def test_an_export_knows_its_end_token_and_its_config_can_be_pasted(config, tmp_path):
    Trainer(config, overrides={"training.steps": 1}).train()
    vocabulary = tokenizers.models.WordLevel({"a": 0, "<|endoftext|>": 1}, "a")
    tokenizers.Tokenizer(vocabulary).save(str(tmp_path / "tokenizer.json"))
    assert cli("export", tmp_path / "out", "-o", tmp_path / "model", "--tokenizer", tmp_path)[0] == 0
    described = json.loads((tmp_path / "model/config.json").read_text())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model").eos_token_id == described["eos_token_id"] == 1
    assert Trainer(config | {"model": described | {"transformers_version": "5"}}).train()[0].step == 2


def test_export_to_bfloat16_and_its_refusals(config, tmp_path):
    Trainer(config, overrides={"training.steps": 3}).train()
    assert cli("export", tmp_path / "out", "-o", tmp_path / "half", "--dtype", "bfloat16")[0] == 0
    half = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "half")
    own = decoder_of(loading(config, tmp_path / "out") | {"output_dir": str(tmp_path / "other")})
    assert torch.equal(half.lm_head.weight, own.lm_head.weight.bfloat16())
    assert "is not empty" in cli("export", tmp_path / "out", "-o", tmp_path / "half")[2]
    assert "no checkpoint" in cli("export", tmp_path / "half", "-o", tmp_path / "new")[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "config.json: `model_type` is not supported"),
        ({"hidden_act": "gelu"}, "config.json: `model.hidden_act` is not supported"),
        ({"use_sliding_window": True}, "use_sliding_window` is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "rope_type` is dynamic"),
        ({"intermediate_size": 48}, r"gate_proj.weight` is \[44, 24\] there, and \[48, 24\] here"),
        ({"num_hidden_layers": 5}, "model.layers.4.input_layernorm.weight` is absent there"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(config, tmp_path, changes, message):
    saved_by_transformers(tmp_path, "qwen3")
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | changes))
    with pytest.raises(TrainprobeError, match=message):
        Trainer(loading(config, tmp_path)).train()


def test_fewer_layers_load_with_a_remark(config, tmp_path, capsys):
    saved_by_transformers(tmp_path, "llama")
    Trainer(loading(config, tmp_path), overrides={"model.num_hidden_layers": 3, "training.steps": 1}).train()
    assert "9 tensors of" in capsys.readouterr().out


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loss_in_chunks_is_the_plain_one(monkeypatch, dtype, is_weighted):
    monkeypatch.setattr("trainprobe.train.pytorch.loss._CHUNK_VALUES", 150)
    torch.manual_seed(0)
    logits, labels = (5 * torch.randn(2, 17, 50)).to(dtype).requires_grad_(), torch.randint(50, (2, 17))
    labels[0, 3:9] = IGNORED
    weights = (labels != IGNORED) * (torch.rand(2, 17) if is_weighted else 1.0)
    got = SummedLoss()(logits.clone(), labels, weights if is_weighted else None)
    assert "InChunks" in got.grad_fn.name()
    expected = (F.cross_entropy(logits.transpose(1, 2).float(), labels, reduction="none") * weights).sum()
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value / 7, logits)[0] for value in (got, expected)))


def test_first_weights_are_normal_and_alike_in_any_piece():
    model, name = Model(**LLAMA | {"vocab_size": 9000}), "lm_head.weight"
    weights = RandomWeights(model, 1)
    table = weights.read(name, whole((9000, 24)))
    assert table.std() == pytest.approx(0.1, rel=0.01) and len(np.unique(table, axis=0)) == 9000
    np.testing.assert_array_equal(weights.read(name, np.s_[2000:7001, 5:17]), table[2000:7001, 5:17])
    for other in (
        RandomWeights(model, 2).read(name, whole((9, 24))),
        weights.read("model.embed_tokens.weight", whole((9, 24))),
    ):
        assert not (other == table[:9]).any()


@pytest.mark.acceptance
def test_smollm2_gives_the_logits_of_transformers_and_comes_back(config, tmp_path):
    name, text = "HuggingFaceTB/SmolLM2-135M", tmp_path / "text.txt"
    text.write_text(transformers.PreTrainedModel.from_pretrained.__doc__)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text.read_text(), return_tensors="pt").input_ids[:, :512]
    source = {"seq_length": 128, "data_path": [str(text)], "tokenizer": f"hf://{name}"}
    config = loading(config, f"hf://{name}") | {"train_dataset": {"dataloader": {"config": source}}}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    error = logit_error(decoder_of(config), theirs, tokens)
    print(f"logits differ by {error:.1e}")
    assert error < 1e-4

    small = {
        "training": {"steps": 3, "local_batch_size": 1, "global_batch_size": 1},
        "lr_scheduler.learning_rate": 1e-4,
    }
    assert train(config, 3, small | parallel("tp=3 sequence_parallel=false") | {f"{SOURCE}.split": "1"})[0].loss < 5
    assert cli("export", tmp_path / "out", "-o", tmp_path / "exported", "--tokenizer", f"hf://{name}")[0] == 0
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    trained = decoder_of(loading(config, tmp_path / "out") | {"output_dir": str(tmp_path / "other")})
    assert logit_error(trained, back, tokens) < 1e-4 < logit_error(trained, theirs, tokens)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "exported").eos_token_id == 0
