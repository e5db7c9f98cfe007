#!/bin/bash
export CUDA_VISIBLE_DEVICES=0,1
torchrun --nproc-per-node 2 "$(dirname "$0")/train.py" --steps 30
