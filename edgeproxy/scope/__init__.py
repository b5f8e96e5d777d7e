"""The one decision: which endpoints of each Service this node may use. No I/O."""
