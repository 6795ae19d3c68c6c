"""The command `arm-aot`."""

from arm.cli.compile_command import command, main

__all__ = ["command", "main"]

if __name__ == "__main__":
    command()
