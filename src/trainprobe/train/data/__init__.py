"""Megatron's token files, and the batches that come from them."""
