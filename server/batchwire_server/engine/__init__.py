"""Worker processes, shared memory and the scheduling of batches."""
