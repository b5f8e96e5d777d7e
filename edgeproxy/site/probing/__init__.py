"""Sends the probes, and keeps track of which endpoints answer them."""
