"""The coordinator daemon: a pure core (state, reconciler, planner) in a thin asyncio shell."""
