"""The `tensorherd` command."""
