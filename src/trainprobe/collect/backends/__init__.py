"""The code that imports a framework."""
