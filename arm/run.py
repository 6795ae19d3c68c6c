"""The command `arm-run`."""

from arm.cli.run_command import command, main

__all__ = ["command", "main"]

if __name__ == "__main__":
    command()
