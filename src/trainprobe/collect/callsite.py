"""The source line that a call belongs to."""

from __future__ import annotations

import dis
import inspect
import os
import sys
import sysconfig
from types import CodeType, FrameType

from trainprobe.version import PACKAGE_FOLDER

Site = tuple[str, int]
NOWHERE: Site = ("", 0)
_ONLY_WRAP = ("contextlib.py", "typing_extensions.py")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_CALL_WITH_STARS = dis.opmap["CALL_FUNCTION_EX"]


def _passes_on(frame: FrameType) -> bool:
    """Whether a function of `*args, **kwargs` now hands them on, as a wrapper does. Its other calls are its own."""
    code = frame.f_code
    return code.co_code[frame.f_lasti] == _CALL_WITH_STARS and code.co_name not in ("forward", "construct")


def is_standard(filename: str) -> bool:
    return filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename


class CallSites:
    """Finds the innermost frame that is not the framework's, ours or a wrapper's. The trainer counts as a job."""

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

    def of_function(self, function: object) -> Site:
        """Where it, or a callable object's class, is written. NOWHERE for the framework's own."""
        function = getattr(function, "func", function)
        function = function if inspect.isroutine(function) else type(function).__call__
        code = getattr(inspect.unwrap(function), "__code__", None)
        file = self.shown_name(code.co_filename) if code else ""
        return (file, code.co_firstlineno) if code and file else NOWHERE

    def current(self, wrappers: tuple[CodeType, ...] = ()) -> Site:
        """`wrappers` are known to lie around the function that is called."""
        frame = sys._getframe().f_back
        while frame is not None:
            code = frame.f_code
            name = self._shown.get(code.co_filename)  # this runs for every operator
            if name is None:
                name = self.shown_name(code.co_filename)
            if (
                name
                and code not in wrappers
                and not (code.co_flags & _ANY_ARGUMENTS == _ANY_ARGUMENTS and _passes_on(frame))
            ):
                return name, frame.f_lineno or 0
            frame = frame.f_back
        return NOWHERE
