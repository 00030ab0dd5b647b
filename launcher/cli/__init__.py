"""The `launcher` command: parse, call, print."""
