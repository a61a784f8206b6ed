"""The subcommands of `batchwire-server`."""
