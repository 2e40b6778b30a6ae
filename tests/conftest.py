import logging

import pytest


@pytest.fixture
def info(caplog, monkeypatch):
    """What Lightning's logger prints."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
    caplog.set_level(logging.INFO)
    return caplog
