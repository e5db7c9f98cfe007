import pytest


@pytest.fixture(autouse=True)
def own_key(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINPROBE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TRAINPROBE_TOKEN_KEY", raising=False)
