"""Criteria, the ranking that they give, and how often it misleads."""
