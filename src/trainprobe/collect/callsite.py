"""The source line that a call belongs to."""

from __future__ import annotations

import os
import sys
import sysconfig

from trainprobe.version import PACKAGE_FOLDER

Site = tuple[str, int]
NOWHERE: Site = ("", 0)
_ONLY_WRAP = ("contextlib.py", "typing_extensions.py")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


def is_standard(filename: str) -> bool:
    return filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename


class CallSites:
    """Finds the innermost frame that is neither the framework's nor trainprobe's. The trainer counts as a job."""

    def __init__(self, *framework_folders: str, hides_standard_library: bool = False) -> None:
        self._hides_standard_library = hides_standard_library
        self._hidden = (PACKAGE_FOLDER, *(folder + os.sep for folder in framework_folders))
        self._trainer = os.path.join(PACKAGE_FOLDER, "train", "")
        self._shown: dict[str, str] = {}

    def shown_name(self, filename: str) -> str:
        """The file's absolute path, or "" if it is not the user's."""
        name = self._shown.get(filename)
        if name is None:
            hidden = filename.startswith(self._hidden) or os.path.basename(filename) in _ONLY_WRAP
            hidden |= self._hides_standard_library and is_standard(filename)
            hidden = hidden and not filename.startswith(self._trainer)
            name = "" if hidden else filename if filename.startswith("<") else os.path.abspath(filename)
            self._shown[filename] = name
        return name

    def current(self) -> Site:
        frame = sys._getframe().f_back
        while frame is not None:
            name = self._shown.get(frame.f_code.co_filename)  # this runs for every operator
            if name or (name is None and (name := self.shown_name(frame.f_code.co_filename))):
                return name, frame.f_lineno or 0
            frame = frame.f_back
        return NOWHERE
