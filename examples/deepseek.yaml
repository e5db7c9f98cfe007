# A small DeepSeek-V3 learns this project's own manual with Muon:
#
#   trainprobe train --config examples/deepseek.yaml
#   trainprobe launch --worker-num 2 trainprobe train --config examples/deepseek.yaml --parallelism.expert_parallel 2
#
# docs/train-settings.md lists every key.

output_dir: output/deepseek

model:
  model_type: deepseek_v3
  vocab_size: 257
  hidden_size: 96
  intermediate_size: 256
  num_hidden_layers: 3
  first_k_dense_replace: 1
  num_nextn_predict_layers: 1

  num_attention_heads: 4
  q_lora_rank: 64
  kv_lora_rank: 32
  qk_nope_head_dim: 16
  qk_rope_head_dim: 8
  v_head_dim: 24

  n_routed_experts: 8
  num_experts_per_tok: 2
  moe_intermediate_size: 64
  n_group: 4
  topk_group: 2
  router_aux_loss_coef: 0.0001

training:
  steps: 200
  local_batch_size: 4
  global_batch_size: 8

optimizer:
  type: Muon
  weight_decay: 0.1

lr_scheduler:
  type: CosineWithWarmUpLR
  learning_rate: 5.e-3
  lr_end: 5.e-4
  warmup_steps: 10

train_dataset:
  dataloader:
    config:
      seq_length: 128
      eod: 256
      tokenizer: bytes
      data_path: ["../docs/*.md"]
