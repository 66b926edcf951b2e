"""The process that runs one shard."""
