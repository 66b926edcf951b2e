"""How weights are kept: plain, quantised, or with an adapter to merge."""
