"""One rule for each PyTorch operator: what it is in float TOSA. Importing this package registers them all."""

from arm.compiler.lowering import (  # noqa: F401
    arithmetic,
    attention,
    convolution,
    functions,
    indexing,
    linear,
    movement,
    normalization,
    ordering,
    pooling,
    quantized,
    recurrent,
    reductions,
    resampling,
    sampling,
    scans,
    scattering,
)
