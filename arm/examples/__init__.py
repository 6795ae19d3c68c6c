from pathlib import Path

DIGITS = Path(__file__).parent / "digits"
