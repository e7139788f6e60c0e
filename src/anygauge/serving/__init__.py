"""Trying and shipping a result."""
