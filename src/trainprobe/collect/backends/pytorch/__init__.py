"""Recording a PyTorch job."""
