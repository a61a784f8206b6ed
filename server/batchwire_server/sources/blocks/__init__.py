"""Sharded datasets that are opened from their counts, and read a block at a time.

A block is a shard, or some row groups of a Parquet or Arrow file. Opening needs only the number of
samples in each block, so time and memory follow the number of blocks. Start with `block_format.py`,
which says what a format provides, and `block_source.py`. docs/large-data.md is the user's view.
"""
