"""The error that ends a command."""


class FatalError(Exception):
    """Something that the user must mend. Its message is one line that says what to do."""


class UsageError(FatalError):
    """The command line is wrong."""


class NoCacheError(FatalError):
    """A standby has nothing to serve from."""
