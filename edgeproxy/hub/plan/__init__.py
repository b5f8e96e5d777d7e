"""Objects in, desired objects and status out. No socket, clock or await."""
