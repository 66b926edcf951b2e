"""The worker daemon: an agent, and a process for each shard."""
