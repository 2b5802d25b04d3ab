"""The built-in environments, and the processes in which environments run."""
