"""The copy of the store on disk."""
