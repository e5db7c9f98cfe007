"""Recording a MindSpore step. Start at `recorder.py`."""
