"""Which tokens run in which step, and on which KV pages. It is pure, and runs on the first stage."""
