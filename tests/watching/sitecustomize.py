"""On a test server's PYTHONPATH, this prints each file that is opened below the folder WATCHED."""

import os
import sys


def _on_event(event, arguments):
    path = str(arguments[0]) if event == "open" else ""
    if path.startswith(os.environ["WATCHED"]) and os.path.isfile(path):
        os.write(1, f"opens {path}\n".encode())


sys.addaudithook(_on_event)
