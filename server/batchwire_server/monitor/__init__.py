"""Metrics, the status page and pictures of batches."""
