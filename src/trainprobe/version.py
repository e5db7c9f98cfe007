"""The release, apart from `__init__` so that the lowest layers can import it."""

import os

PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
__version__ = "0.2.0"
