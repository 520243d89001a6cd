"""Minimisers. Each sees only a flat vector and an objective."""
