"""The worker processes that check and run points, and the pool that watches over them."""
