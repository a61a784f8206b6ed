"""Other projects' containers of records."""
