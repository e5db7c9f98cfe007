"""MindSpore's primitives that also return memory for their backward kernel. What it holds is not defined."""

# By the primitive's name: how many outputs come before the workspace.
RESULTS = {"LSTM": 3, "LSTMV2": 3, "GRUV2": 2, "CudnnGRU": 2, "BatchNorm": 1, "CTCLossV2": 1}
