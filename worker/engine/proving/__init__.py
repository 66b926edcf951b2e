"""Proves on a miniature how a model may run, and describes it to the planner."""
