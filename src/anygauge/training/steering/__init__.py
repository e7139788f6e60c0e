"""Branches a run, rewinds it, and tells what it trained on."""
