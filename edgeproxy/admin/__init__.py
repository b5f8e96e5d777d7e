"""What operators see: health, metrics, Events, and the reports behind the commands."""
