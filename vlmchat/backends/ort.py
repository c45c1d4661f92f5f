"""ONNX Runtime with its telemetry off. Import it from here."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
import onnxruntime as ort

__all__ = ["ort"]
