"""Runs the processes of jobs."""
