"""Memory that the server shares with its workers: batches, indexes and cached samples."""
