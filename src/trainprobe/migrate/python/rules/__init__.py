"""A file for each kind of code that is tied to CUDA. `examining.py` lists them."""
