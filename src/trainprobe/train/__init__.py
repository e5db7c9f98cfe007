"""Pretraining from one YAML file. Only `pytorch/` and `mindspore/` import a framework."""
