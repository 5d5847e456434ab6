"""Turns mask and score functions into text in the expression language."""
