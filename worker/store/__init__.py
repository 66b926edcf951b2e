"""A worker's part in the store: serving chunks, keeping its copies, and reading origins."""
