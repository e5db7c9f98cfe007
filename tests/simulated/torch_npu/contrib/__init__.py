"""The optional parts of the plug-in."""
