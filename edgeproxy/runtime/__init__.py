"""What every running part shares: settings, problems, tasks and listening sockets."""
