"""Saves the small language model in the folder that is named."""

import sys
from pathlib import Path

from arm.testing import tiny_language_model

if __name__ == "__main__":
    tiny_language_model.save(Path(sys.argv[1]))
