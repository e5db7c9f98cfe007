"""`migrate --run`: CUDA calls go to the device at hand."""
