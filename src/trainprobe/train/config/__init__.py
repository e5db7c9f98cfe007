"""The YAML file: its sections, and how it is read."""

from trainprobe.train.extras import optional_module

optional_module("pydantic")
