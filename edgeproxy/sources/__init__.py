"""What fills the store: an API server, manifests, or the cache on disk."""
