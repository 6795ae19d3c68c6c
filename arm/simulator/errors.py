from arm.base.errors import CheckError


class SimulationError(CheckError):
    """A command stream that the hardware would fault on, or whose result is not defined."""
