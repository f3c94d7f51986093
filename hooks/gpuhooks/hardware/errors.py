"""Why a driver would not do something. Callers go by these types, never by a message."""

from gpuhooks.system.deadline import TimedOut
from gpuhooks.system.errors import Failure


class DriverError(Failure):
    """Unless it is `Rejected`, a setter that raises this may have taken effect."""


class Rejected(DriverError):
    """The driver turned the call down, so it is known to have changed nothing."""


class NotSupported(Rejected):
    """This GPU has no such value or control."""


class NotInDriver(NotSupported):
    """This release of the driver, or of its binding, lacks the call."""


class NotPermitted(Rejected):
    """This account may not do that."""


class NotFound(DriverError):
    """There is no such thing at the moment, such as a slice or a sample."""


class Impossible(DriverError):
    """The driver reported success, with an answer that no GPU can give."""


class Lost(DriverError):
    """The GPU has fallen off the bus, or needs a reset."""


class NeedsReset(Lost):
    """It is still on the bus."""


class Disconnected(DriverError):
    """The driver is not loaded, or was loaded again since we connected to it."""


class NoDriver(DriverError):
    """We could not connect to the driver."""


class NotInstalled(NoDriver):
    """The node has none of this vendor's libraries, as is usual where it has no GPU."""


class DriverTimedOut(DriverError, TimedOut):
    """The driver itself gave up waiting. Where we do, the error is a plain `TimedOut`."""
