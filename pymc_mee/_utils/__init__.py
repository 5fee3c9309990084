"""Helpers that every layer shares: errors, users' data, matrices, threads and progress."""
