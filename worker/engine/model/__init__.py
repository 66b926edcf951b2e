"""Turns a transformers model into one that can be cut, and run on a backend."""
