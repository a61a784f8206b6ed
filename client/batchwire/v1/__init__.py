"""Code generated from proto/batchwire/v1 by `make proto`."""
