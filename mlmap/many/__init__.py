"""Fit one likelihood to many data sets."""
