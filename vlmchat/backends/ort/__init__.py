"""ONNX Runtime set up as we need it, with a writer of graphs. Import it from here."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime is imported
# The decoder's attention is a tenth faster in one piece than in tiles, in a step and in prefill (on two AVX2 cores).
os.environ.setdefault("ORT_GQA_DISABLE_FLASH_ATTENTION", "1")
import onnxruntime as ort

__all__ = ["ort"]
