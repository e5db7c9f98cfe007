import pytest

from tests.precheck.checking import checking


@pytest.fixture(scope="package")
def check(tmp_path_factory):
    with checking(tmp_path_factory.mktemp("precheck")) as check:
        yield check
