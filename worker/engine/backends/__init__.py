"""Products and the KV cache on each kind of device."""
