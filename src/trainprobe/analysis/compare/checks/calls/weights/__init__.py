"""Checks of the weights, their updates, and the state that outlives a step."""
