"""Each module has `CHECKS`: by name, a function of a `Target` that returns a remark, fails, or raises `NotRun`."""

# By module. They start in this order, the broadest first.
TITLES = {
    "commands": "Collectors and commands",
    "faults": "Planted faults, CPU against device",
    "features": "Fused kernels, streams and graphs",
    "healthy": "Healthy pairs, CPU against device",
    "precheck": "Pre-check",
}
