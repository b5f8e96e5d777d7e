"""Service routing and cluster DNS for Kubernetes edge nodes."""

__version__ = "0.1.0"
