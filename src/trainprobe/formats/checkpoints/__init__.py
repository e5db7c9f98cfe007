"""The tensors in other programs' files, read with NumPy alone, one at a time. Start at formats.py."""
