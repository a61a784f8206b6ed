"""What a URL is made of, for the server that prints one and the client that reads it."""

import re

DEFAULT_PORT = 50051
SCHEME = "batchwire://"
TOKEN_PATTERN = re.compile(r"[\w.~+/=-]+", re.ASCII)
PINNED_NAME = "batchwire"
"""The name in a server's own certificate, whatever its host is called."""
