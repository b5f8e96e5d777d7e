"""Turns the scoped view into kernel rules."""
