"""Builds small .tflite files, and runs any on LiteRT."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

TYPES = {name.lower(): number for name, number in vars(schema.TensorType).items() if name.isupper()}


def packed(model):
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpacked(content):
    return schema.ModelT.InitFromPackedBuf(content, 0)


def filled(made, **fields):
    for name, value in fields.items():
        assert hasattr(made, name), name
        setattr(made, name, value)
    return made


class Net:
    """A subgraph. Tensors are their indices. With `grid`, which is a type, a scale and a zero point, what would be a
    float activation is quantized.
    """

    def __init__(self, grid=None, model=None):
        self.model = model or filled(
            schema.ModelT(), version=3, subgraphs=[], operatorCodes=[], buffers=[schema.BufferT()], signatureDefs=[]
        )
        self.grid, self.index, self.random = grid, len(self.model.subgraphs), np.random.default_rng(0)
        self.graph = filled(schema.SubGraphT(), tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)

    def subgraph(self):
        return Net(self.grid, self.model)

    def tensor(self, shape=(), dtype=None, scale=None, zero=None, axis=0, **fields):
        if dtype is None:
            dtype, usual, offset = self.grid or ("float32", None, None)
            scale, zero = usual and (scale or usual), offset if zero is None else zero
        name = f"t{self.index}_{len(self.graph.tensors)}"
        tensor = filled(schema.TensorT(), **{"shape": list(shape), "type": TYPES[dtype], "name": name} | fields)
        if scale is not None:
            scales = np.atleast_1d(scale).tolist()
            grid = {"scale": scales, "zeroPoint": [zero or 0] * len(scales), "quantizedDimension": axis}
            tensor.quantization = filled(schema.QuantizationParametersT(), **grid)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *shape, **settings):
        self.graph.inputs.append(self.tensor(shape, **settings))
        return self.graph.inputs[-1]

    def constant(self, data, **settings):
        """Python's numbers are int32 or float32."""
        if not isinstance(data, np.ndarray):
            data = np.array(data, np.int32 if np.array(data).dtype.kind == "i" else np.float32)
        self.model.buffers.append(filled(schema.BufferT(), data=np.frombuffer(data.tobytes(), np.uint8)))
        settings = {"shape": data.shape, "dtype": data.dtype.name} | settings
        return self.tensor(buffer=len(self.model.buffers) - 1, **settings)

    def weights(self, *shape, axis=None, dtype=None, size=0.3):
        """Seeded, and quantized as the activations ask. With an axis, int8 has a scale for each of its indices."""
        data = self.random.uniform(-size, size, shape).astype(np.float32)
        dtype = dtype or (self.grid and self.grid[0].replace("16", "8"))
        if dtype in (None, "float32"):
            return self.constant(data)
        if dtype == "uint8":
            return self.constant((data / size * 100 + 120).astype(dtype), scale=size / 100, zero=120)
        top = np.iinfo(dtype).max
        scale = size / top * (1 if axis is None else self.random.uniform(0.5, 1, shape[axis]))
        return self.constant((data / size * top).astype(dtype), scale=scale, axis=axis or 0)

    def bias(self, count, weights):
        data = self.random.uniform(-0.5, 0.5, count).astype(np.float32)
        if not self.grid:
            return self.constant(data)
        scale = np.array(self.graph.tensors[weights].quantization.scale, np.float32) * np.float32(self.grid[1])
        return self.constant((data / scale).astype("int64" if self.grid[0] == "int16" else "int32"), scale=scale)

    def op(self, kind, *inputs, out=None, count=1, options=None, **fields):
        """An input that is a list is a constant. `options` names the table that has the `fields`."""
        number, codes = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM), self.model.operatorCodes
        code = {"builtinCode": number, "deprecatedBuiltinCode": min(number, 127)}
        code["version"] = 2 if kind == "BROADCAST_TO" else 1  # LiteRT has no older one.
        codes.append(filled(schema.OperatorCodeT(), **code, customCode=None if kind.isupper() else kind))
        outputs = [self.tensor(**out or {}) for _ in range(count)]
        given = [self.constant(x) if isinstance(x, list | np.ndarray) else -1 if x is None else x for x in inputs]
        operator = filled(schema.OperatorT(), opcodeIndex=len(codes) - 1, inputs=given, outputs=outputs)
        if options:
            union = "" if hasattr(schema.BuiltinOptions, f"{options}Options") else "2"
            number = getattr(getattr(schema, f"BuiltinOptions{union}"), f"{options}Options")
            table = filled(getattr(schema, f"{options}OptionsT")(), **fields)
            fields = {f"builtinOptions{union}": table, f"builtinOptions{union}Type": number}
        self.graph.operators.append(filled(operator, **fields))
        return outputs[0] if count == 1 else outputs

    def gives(self, outputs, signature=None):
        self.graph.outputs = outputs if isinstance(outputs, list) else [outputs]
        if signature:
            inputs, outputs = (
                [filled(schema.TensorMapT(), name=f"{stem}{at}", tensorIndex=x) for at, x in enumerate(side)]
                for stem, side in (("x", self.graph.inputs), ("y", self.graph.outputs))
            )
            fields = {"signatureKey": signature, "subgraphIndex": self.index, "inputs": inputs, "outputs": outputs}
            self.model.signatureDefs.append(filled(schema.SignatureDefT(), **fields))
        return self

    def save(self, folder):
        (path := folder / "net.tflite").write_bytes(packed(self.model))
        return path


class Lite:
    """LiteRT's reference kernels."""

    def __init__(self, content):
        self.lite = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        self.lite.allocate_tensors()
        self.inputs, self.outputs = self.lite.get_input_details(), self.lite.get_output_details()

    def __call__(self, *inputs):
        for detail, x in zip(self.inputs, inputs, strict=True):
            self.lite.set_tensor(detail["index"], np.asarray(x))
        self.lite.invoke()
        return [self.lite.get_tensor(detail["index"]) for detail in self.outputs]


def grid_of(tensor):
    grid = tensor.quantization
    return (grid.scale, grid.zeroPoint) if grid and grid.scale is not None and len(grid.scale) else None
