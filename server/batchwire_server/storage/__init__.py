"""Listing files, and reading ranges of their bytes."""
