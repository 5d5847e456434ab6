"""The exceptions, which match the C++ library's."""


class Error(Exception):
    """The base of flashjit's exceptions."""


class InvalidArgument(Error, ValueError):
    """The caller's mistake. The message names the offending value and what would be accepted."""


class PlatformError(Error, RuntimeError):
    """The machine lacks something, or the driver or a compiler failed."""


class InternalError(Error, RuntimeError):
    """A bug in flashjit."""
