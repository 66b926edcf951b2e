"""Calling a cluster from Python."""
