"""Fetches the blocks that jobs are about to read, and removes them after use.

A stream's requests wait at its `BlockGate` until their windows are in the state folder, so no
worker waits for a download. The `BlockKeeper` loads each window once, for all streams that need it.
None of this decides what a batch holds: a worker loads by itself any block that it does not find.
"""
