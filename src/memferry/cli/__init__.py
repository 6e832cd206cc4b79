"""The `memferry` command."""
