"""The `trajstore` command."""
