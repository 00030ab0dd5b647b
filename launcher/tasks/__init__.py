"""The `Task` protocol and the built-in tasks. They know no devices and no whole config."""
