"""Takes MODULE:NAME arguments, and fails unless each can be imported."""

import pkgutil
import sys

assert sys.argv[1:] and all(map(pkgutil.resolve_name, sys.argv[1:]))
