"""The quirks of edge platforms' API servers, kept out of the plain watch code."""
