"""What the packages `msprobe` and `mindformers` of this distribution are made of."""
