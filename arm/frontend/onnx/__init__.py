"""ONNX files as a source."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Else ONNX Runtime reports its sessions to its maker.
