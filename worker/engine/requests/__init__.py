"""Reads requests on the first stage, and makes the pieces of their answers."""
