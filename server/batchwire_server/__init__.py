"""The batchwire server. This file imports nothing, so thread limits can be set before NumPy."""
