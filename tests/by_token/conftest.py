import pytest


@pytest.fixture(autouse=True)
def fixed_key(tmp_path, monkeypatch):
    """The key chooses the sketches' signs, and so the estimates' noise."""
    monkeypatch.setenv("TRAINPROBE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TRAINPROBE_TOKEN_KEY", "the tests' key")
