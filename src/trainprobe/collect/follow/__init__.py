"""Leading and following: a target takes the benchmark's weights, batches, draws, choices and layer inputs."""
