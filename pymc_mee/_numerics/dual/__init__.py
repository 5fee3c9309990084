"""The convex dual, its one Newton solver, and the diagnosis of data that it cannot meet."""
