"""Precision, memory, checks, progress and printing: services with no statistics in them."""
