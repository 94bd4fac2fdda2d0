"""How a command fails."""

# Exit codes. The last two are those that shells report for SIGINT and SIGPIPE.
FAILED, INTERRUPTED, PIPE_CLOSED = 1, 130, 141


class CommandError(Exception):
    """A problem that the user can put right. It is shown without a traceback."""
