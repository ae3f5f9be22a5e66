"""The ONNX subset that TensorRT 8.6 accepts, and an emulation of FP16 rounding."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

# The image-processing operators that onnx-tensorrt's docs/operators.md lists as supported by 8.6.
_OPERATORS = """Abs Add And Atan AveragePool BatchNormalization Cast Ceil Clip Concat Constant ConstantOfShape
    Conv ConvTranspose Cos DepthToSpace Div Elu Equal Erf Exp Expand Flatten Floor Gather Gemm
    GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample HardSigmoid Identity
    InstanceNormalization LayerNormalization LeakyRelu Less LessOrEqual Log MatMul Max MaxPool Mean Min Mul
    Neg Not Or Pad Pow PRelu Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize
    Round Shape Sigmoid Sign Sin Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh Tile
    Transpose Unsqueeze Where""".split()  # noqa: SIM905
_FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16}


def infer_tensor_types(model):
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    return {value.name: value.type.tensor_type.elem_type for value in values} | {
        weight.name: weight.data_type for weight in graph.initializer
    }


def find_parser_errors(model):
    """Yield each reason for which the TensorRT parser would reject `model`."""
    if any(opset.domain or opset.version > 17 for opset in model.opset_import):
        yield "only the standard operators up to opset 17 are supported"
    types = infer_tensor_types(model)
    weights = {weight.name for weight in model.graph.initializer}
    io_names = {value.name for value in (*model.graph.input, *model.graph.output)}
    for node in model.graph.node:
        node_types = {name: types[name] for name in (*node.input, *node.output) if name}
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        uint8_names = {name for name, dtype in node_types.items() if dtype == TensorProto.UINT8}
        if node.op_type not in _OPERATORS:
            yield f"No importer registered for op: {node.op_type}"
        if uint8_names and not (
            node.op_type == "Cast" and uint8_names <= io_names and _FLOATS & {*node_types.values()}
        ):
            yield f"{node.name}: uint8 is only for inputs and outputs, cast to or from floats"
        if {TensorProto.UINT16, TensorProto.DOUBLE} & {*node_types.values()}:
            yield f"{node.name}: unsupported type"
        if node.op_type.startswith("Conv") and not weights.issuperset(node.input[1:]):
            yield f"{node.name}: weights must be initializers"
        if node.op_type == "Resize" and (attributes.get("mode") == b"cubic" or attributes.get("antialias")):
            yield f"{node.name}: only nearest and linear resizing are supported"


def create_rounding_session(model, fp16_nodes):
    """Return a session for `model` that rounds every input and output of `fp16_nodes` to FP16.

    With real FP16 operators, ONNX Runtime would compute chains of them in FP32 and hide the error.
    """
    types, nodes = infer_tensor_types(model), []

    def append_rounding(source, target):
        nodes.append(helper.make_node("Cast", [source], [f"{target}/half"], to=TensorProto.FLOAT16))
        nodes.append(helper.make_node("Cast", [f"{target}/half"], [target], to=TensorProto.FLOAT))
        return target

    for index, node in enumerate(model.graph.node):
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT16:
            append_rounding(node.input[0], node.output[0])
        elif node.name in fp16_nodes:
            for input_index, name in enumerate(node.input):
                if types.get(name) in _FLOATS and not (node.op_type == "Resize" and input_index):
                    node.input[input_index] = append_rounding(name, f"{name}/{index}.{input_index}")
            output, node.output[0] = node.output[0], f"{node.output[0]}/exact"
            nodes.append(node)
            append_rounding(node.output[0], output)
        else:
            nodes.append(node)
    weights = [
        numpy_helper.from_array(numpy_helper.to_array(weight).astype(np.float32), weight.name)
        if weight.data_type == TensorProto.FLOAT16
        else weight
        for weight in model.graph.initializer
    ]
    model.graph.CopyFrom(helper.make_graph(nodes, "rounded", model.graph.input, model.graph.output, weights))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)
