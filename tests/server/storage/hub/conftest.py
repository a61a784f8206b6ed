"""Fixtures that provide a Hub on loopback, for this process and for the servers that it starts."""

import pytest
from huggingface_hub import close_session, constants

from support.fake_hub import FakeHub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Yield a FakeHub. The environment leads to it, and has its token."""
    with FakeHub() as running:
        for name, value in running.variables(tmp_path / "hf").items():
            monkeypatch.setenv(name, value)
        # The library has read these variables already.
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf/token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield running
        close_session()
