"""Doing what a refusal says."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

from batchwire._core.text import printable
from batchwire_server.errors import SetupError
from opening import opened


def refused(path):
    """The message, as the command prints it."""
    with pytest.raises(SetupError) as caught:
        opened(path)
    return printable(str(caught.value))


def pasted(message):
    """The splits that the configuration at the end of the message gives."""
    _, found, line = message.partition("with this line: ")
    assert found, message
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pasted.toml").write_text(line)
        return opened(Path(folder, "pasted.toml"))


def labels(source):
    """Every sample's, or None without that field."""
    if "label" not in source.schema:
        return None
    return source.read(np.arange(len(source)), ["label"])["label"].tolist()
