"""Recordings, with their transcripts or classes."""
