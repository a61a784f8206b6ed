"""Getting batches from a server and its replicas."""
