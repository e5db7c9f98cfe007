# Each line is `the target's name: the benchmark's name`.
version: 1
modules:
  "layers.0": "h.0"
  "": "model"
weights:
  "norm.gamma": "ln_f.weight"
