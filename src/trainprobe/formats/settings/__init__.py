"""Reading hyperparameters from launch scripts, command lines, YAML and JSON. Nothing that is read is run."""
