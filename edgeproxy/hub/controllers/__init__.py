"""Each controller watches its objects, asks `plan` what should be, and writes the difference."""
