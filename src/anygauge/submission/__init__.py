"""Handing a job to a scheduler. No torch."""
