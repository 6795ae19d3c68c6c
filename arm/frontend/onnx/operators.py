"""The table of ONNX's operators, by their own names. It imports neither onnx nor ONNX Runtime."""

from arm.frontend.onnx.control import CONTROL
from arm.frontend.onnx.elementwise import ELEMENTWISE
from arm.frontend.onnx.entries import Entry
from arm.frontend.onnx.layers import LAYERS
from arm.frontend.onnx.movement import MOVEMENT
from arm.frontend.onnx.quantized import QUANTIZED
from arm.frontend.onnx.recurrent import RECURRENT
from arm.frontend.onnx.resize import resize
from arm.frontend.onnx.windows import WINDOWS

# ONNX defines these by functions of the others.
_DEFINED = """AffineGrid Attention BlackmanWindow CenterCropPad HammingWindow HannWindow MeanVarianceNormalization
RotaryEmbedding Shrink"""

OPERATORS: dict[str, Entry | None] = {
    **CONTROL,
    **ELEMENTWISE,
    **LAYERS,
    **MOVEMENT,
    **QUANTIZED,
    **RECURRENT,
    **WINDOWS,
    "Resize": resize,
    **dict.fromkeys(_DEFINED.split()),
}
