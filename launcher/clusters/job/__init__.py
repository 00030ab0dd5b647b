"""What runs inside a queued job, once on each of its hosts."""
