"""The errors fxpasses raises. Each message is one line that names the cause and the fix."""


class FxPassesError(Exception):
    """Base class of every error that fxpasses raises on purpose."""


class OptionError(FxPassesError, ValueError):
    """An option is unknown or has a value that is not allowed."""


class GraphError(FxPassesError, ValueError):
    """The input is not a graph, lacks metadata, or does not fit its example inputs."""


class OutputDtypeError(FxPassesError, TypeError):
    """An output does not have the dtype it must have."""


def first_line(error: BaseException | str) -> str:
    """Someone else's message, cut to fit in ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
