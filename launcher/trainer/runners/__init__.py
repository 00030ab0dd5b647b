"""The `Runner` protocol, and the runners that carry a plan out on devices."""
