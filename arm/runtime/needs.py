"""What a .pte needs of the runtime."""

from arm.formats.needs import needs

__all__ = ["needs"]
