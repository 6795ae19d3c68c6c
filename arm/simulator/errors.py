from arm.base.errors import CheckError


class SimulationError(CheckError):
    """A program that the hardware would fault on, or whose result is not defined."""
