"""Logs how a server lists the folder LISTED and those below it, when on its PYTHONPATH.

It logs each folder that is listed, and each folder in which files are looked up. Looking up blocks
while the file LISTED.held exists.
"""

import os
import sys
import time

ROOT = os.environ["LISTED"]


def _on_event(event, arguments):
    if event not in ("os.scandir", "open") or not str(arguments[0]).startswith(ROOT):
        return
    if event == "os.scandir":
        os.write(1, f"lists {arguments[0]}\n".encode())
    elif arguments[2] & os.O_PATH:
        os.write(1, f"looks up {arguments[0]}\n".encode())
        while os.path.exists(f"{ROOT}.held"):
            time.sleep(0.02)


sys.addaudithook(_on_event)
