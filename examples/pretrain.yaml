# A small Llama learns this project's own manual, byte by byte, in about a minute on a CPU:
#
#   python run_mindformer.py --config examples/pretrain.yaml --mode 1
#   bash scripts/msrun_launcher.sh "run_mindformer.py --config examples/pretrain.yaml --mode 1" 8
#
# docs/train-settings.md lists every key.

output_dir: output/pretrain

model:
  model_type: llama
  vocab_size: 257              # the bytes, and the end of a document
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 2
  compute_dtype: float32       # or bfloat16

training:
  steps: 200
  local_batch_size: 2
  global_batch_size: 16
  seed: 42

optimizer:
  type: AdamW
  weight_decay: 0.1

lr_scheduler:
  type: CosineWithWarmUpLR
  learning_rate: 3.e-3
  lr_end: 3.e-4
  warmup_steps: 10

parallelism:
  data_parallel_shard: -1      # the workers that the others leave
  tensor_parallel: 1
  context_parallel: 1
  pipeline_parallel: 1

checkpoint:
  save_interleaved_steps: 100

train_dataset:
  dataloader:
    sizes: [3200, 32, 0]       # samples for training, validation and test
    config:
      seq_length: 128
      split: "95, 5, 0"
      eod: 256
      # Text is tokenized on first use. For a real corpus, name what `trainprobe tokenize` wrote.
      tokenizer: bytes
      data_path: ["../docs/*.md"]
