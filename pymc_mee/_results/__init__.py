"""`Fit`, and all that it reports."""
