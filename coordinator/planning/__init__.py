"""The planner: pure functions of a model's profile, a spec, and what the devices offer."""
