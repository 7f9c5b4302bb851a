"""The package's exceptions."""


class CupolaError(RuntimeError):
    """Any failure of Cupola's."""


class InvalidArgumentError(CupolaError, ValueError):
    """A wrong input, setting or call."""


class UnsupportedError(CupolaError, NotImplementedError):
    """A valid model or setting that Cupola cannot serve."""


class BadFileError(CupolaError):
    """A file is unreadable, unwritable, truncated or damaged."""


class UnavailableError(CupolaError):
    """A library or device is missing."""


class OutOfMemoryError(CupolaError):
    """The host or the device has too little memory."""


class IndexOutOfRangeError(CupolaError, IndexError):
    """The model indexed past the end of a tensor."""


class AccuracyError(CupolaError):
    """An engine's result differs from eager PyTorch's."""


_BY_STATUS = {
    1: InvalidArgumentError,
    2: UnsupportedError,
    3: BadFileError,
    4: UnavailableError,
    5: OutOfMemoryError,
    6: IndexOutOfRangeError,
}


def for_status(status: int) -> type[CupolaError]:
    """The exception for one of cupola.h's status codes."""
    return _BY_STATUS.get(status, CupolaError)
