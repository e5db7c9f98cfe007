"""Recording a PyTorch step. Start at `recorder.py`."""
