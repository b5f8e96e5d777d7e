"""What the cluster says: slim records, and the store that indexes them. No I/O."""
