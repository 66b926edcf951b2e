"""Groups: a rendezvous, and collectives over links."""
