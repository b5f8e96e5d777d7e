"""Ordinary Kubernetes YAML and JSON files as a source."""
