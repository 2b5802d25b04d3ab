"""The failures that end a run with one message and no traceback."""


class UserError(Exception):
    """A mistake in the configuration, data or plug-ins. The process exits with status 2."""


class RunError(Exception):
    """A fault whose cause is known, such as a dead engine. The process exits with status 1."""
