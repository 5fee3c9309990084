"""Predictions at new data, and at observations that are held out."""
