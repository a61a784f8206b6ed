"""The `batchwire` command."""
