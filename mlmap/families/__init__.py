"""Families: log-densities, links and supports. No derivatives and no solver code."""
