import linecache


def held(result):
    """The names of the checks that passed, in a result without any finding."""
    assert (result.verdict, result.findings) == ("match", [])
    return {own["name"] for own in result.checks if own["status"] == "passed"}


def fault(result):
    """The code, the module and the source line of the first error."""
    assert result.verdict == "diverged", result.checks
    first = result.findings[0]
    return first.code, first.module, linecache.getline(first.file or "", first.line or 0)
