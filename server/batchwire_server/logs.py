"""The server's log, on standard output."""

import logging
import sys

from batchwire._text import printable


class _TextLines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level}{printable(record.message)}"


def start_logging() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_TextLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("batchwire_server").setLevel(logging.INFO)
