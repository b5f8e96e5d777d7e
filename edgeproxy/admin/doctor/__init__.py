"""`edgeproxy doctor`: `gather` looks at the host, and `checks` judges what it saw."""
