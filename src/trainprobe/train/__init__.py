"""Pretraining from one YAML file. Only `pytorch/` imports a framework."""
