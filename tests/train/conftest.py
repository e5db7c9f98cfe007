import pytest

from tests.train.configs import tiny, write_corpus


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("data") / "corpus")


@pytest.fixture
def config(corpus, tmp_path):
    return tiny(corpus, tmp_path / "out")
