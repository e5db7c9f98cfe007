"""The environment variables that make `trainprobe.pth` attach to a process."""

ENVIRONMENT_VARIABLE = "TRAINPROBE_SETTINGS"
WORKER_AGENT_VARIABLE = "TRAINPROBE_WITNESS"  # the launcher's orders to a worker
REDIRECT_VARIABLE = "TRAINPROBE_REDIRECT"
