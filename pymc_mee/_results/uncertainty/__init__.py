"""The error of the estimate: standard errors, resampling and tests."""
