"""The tables and tensors of one recorded step."""
