"""The large linear layers of a program, which its methods may share."""

from hashlib import sha256

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from arm.ir.graph import Node, Value
from arm.ir.program import Program

MIN_WEIGHTS = 1 << 14  # A smaller layer costs little, however it is stored.
_digests = WeakIdKeyDictionary()


def digest(constant: Value | Tensor) -> bytes:
    """Of its elements, whatever its shape."""
    data = constant if isinstance(constant, Tensor) else constant.data
    assert data is not None
    if data not in _digests:
        _digests[data] = sha256(data.contiguous().numpy().data).digest()
    return bytes(_digests[data])


def is_linear(node: Node) -> bool:
    """Whether it is a 1x1 convolution of every pixel, with many constant weights."""
    if node.op != "conv2d" or node.inputs[1].data is None or node.inputs[2].data is None:
        return False
    weight = node.inputs[1]
    is_plain = weight.shape[1:3] == (1, 1) and node.inputs[0].shape[:3] == node.output.shape[:3]
    return is_plain and weight.numel >= MIN_WEIGHTS


def linear_layers(program: Program) -> list[list[Node]]:
    """For each set of weights, the nodes that have it."""
    layers = dict[tuple[bytes, int], list[Node]]()
    for node in filter(is_linear, program.union().nodes):
        layers.setdefault((digest(node.inputs[1]), node.output.shape[3]), []).append(node)
    return list(layers.values())
