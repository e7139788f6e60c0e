"""Transitional."""

from anygauge.training.reference import with_reference as with_base_scores  # noqa: F401
