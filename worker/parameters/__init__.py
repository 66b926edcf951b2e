"""One shard of a parameter server."""
