"""A fake TensorRT that executes the ONNX graph on the CPU and, like the real one, fails by return value.

FAKE_TENSORRT selects the version. test_real_bindings.py checks every public name here against that version's
real wheel, so code that runs on this fake calls nothing that the real library lacks.
"""

import enum
import json
import os
import signal
import time
import weakref
from functools import partial
from pathlib import Path

import fake_graph as _graph
import numpy as np
import onnx
from pycuda import driver as _cuda

__version__ = os.environ["FAKE_TENSORRT"]
_MAJOR = int(__version__.split(".")[0])

NetworkDefinitionCreationFlag = enum.IntEnum(
    "NetworkDefinitionCreationFlag",
    {8: {"EXPLICIT_BATCH": 0}, 10: {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1}, 11: {"STRONGLY_TYPED": 0}}[
        _MAJOR
    ],
)
BuilderFlag = enum.Enum("BuilderFlag", "TF32 FP16 OBEY_PRECISION_CONSTRAINTS" if _MAJOR < 11 else "TF32")
DataType = enum.Enum("DataType", "FLOAT HALF UINT8 INT32 BOOL")
LayerInformationFormat = enum.Enum("LayerInformationFormat", "JSON")
LayerType = enum.Enum("LayerType", "CAST CONSTANT ELEMENTWISE IDENTITY")
MemoryPoolType = enum.Enum("MemoryPoolType", "WORKSPACE")
OnnxParserFlag = enum.Enum("OnnxParserFlag", "NATIVE_INSTANCENORM")
ProfilingVerbosity = enum.Enum("ProfilingVerbosity", "LAYER_NAMES_ONLY DETAILED NONE")
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")

_TYPES = {1: DataType.FLOAT, 2: DataType.UINT8, 7: DataType.INT32, 9: DataType.BOOL, 10: DataType.HALF}


def nptype(trt_type):
    return {DataType.FLOAT: np.float32, DataType.HALF: np.float16, DataType.UINT8: np.uint8}[trt_type]


def _make_readonly_property(name):
    return property(lambda self: getattr(self, f"_{name}"))


def _make_writable_property(name):
    return _make_readonly_property(name).setter(lambda self, value: setattr(self, f"_{name}", value))


class _PybindObject:
    """Rejects undeclared attributes, as a pybind11 class does."""

    def __init__(self, **fields):
        self.__dict__.update({f"_{name}": value for name, value in fields.items()})

    def __setattr__(self, name, value):
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(name)
        super().__setattr__(name, value)


class ILogger:
    Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)

    def log(self, severity, msg):
        raise NotImplementedError


def _should_fail(logger, call, reason=None):
    """Return whether `call` fails, because of `reason` or an injected fault, and log the cause."""
    reason = reason or (_cuda.has_fault(call) and f"injected fault in\n{call}")
    if reason:
        logger.log(ILogger.Severity.ERROR, reason)
    return bool(reason)


def _get_platform():
    return f"{__version__} {os.environ.get('FAKE_GPU')}"


class ITensor(_PybindObject):
    dtype = _make_readonly_property("dtype")


class ILayer(_PybindObject):
    _precision = _output_type = None
    _num_outputs = 1
    name, type, num_outputs = (
        _make_readonly_property("name"),
        _make_readonly_property("type"),
        _make_readonly_property("num_outputs"),
    )

    def get_output(self, index):
        return ITensor(dtype=self._dtype)

    if _MAJOR < 11:
        precision = _make_writable_property("precision")

        def set_output_type(self, index, dtype):
            self._output_type = dtype


class INetworkDefinition(_PybindObject):
    num_layers = property(lambda self: len(self._layers))

    def get_layer(self, index):
        return self._layers[index]


class OnnxParser(_PybindObject):
    num_errors = property(lambda self: len(self._errors))

    def __init__(self, network, logger):
        super().__init__(network=network, errors=[])

    def set_flag(self, flag):
        assert isinstance(flag, OnnxParserFlag)

    def parse(self, model, path=None):
        model = onnx.load_from_string(model)
        self._errors = list(_graph.find_parser_errors(model))
        if _MAJOR < 10 and not self._network._flags & 1:
            self._errors.append("the ONNX parser needs an explicit batch dimension")
        types = _graph.infer_tensor_types(model)
        self._network._model, self._network._parser = model, weakref.ref(self)
        self._network._layers = [
            ILayer(
                name=node.name,
                type=LayerType.CAST if node.op_type == "Cast" else LayerType.ELEMENTWISE,
                dtype=_TYPES[types[node.output[0]]],
            )
            for node in model.graph.node
        ]
        return not self._errors

    def get_error(self, index):
        return self._errors[index]


class ITimingCache(_PybindObject):
    def serialize(self):
        return memoryview(self._content + b"+")  # one "+" per build that used this cache


class IBuilderConfig(_PybindObject):
    _profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
    profiling_verbosity = _make_writable_property("profiling_verbosity")

    def set_memory_pool_limit(self, pool, pool_size):
        assert isinstance(pool, MemoryPoolType)

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(content=serialized_timing_cache or _get_platform().encode())

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = weakref.ref(cache)
        return cache._content.startswith(_get_platform().encode())


class Builder(_PybindObject):
    def __init__(self, logger):
        super().__init__(logger=logger)

    def create_builder_config(self):
        return IBuilderConfig(flags={"TF32"})

    def create_network(self, flags=0):
        return INetworkDefinition(flags=flags, strong=_MAJOR == 11 or (_MAJOR == 10 and flags & 2))

    def build_serialized_network(self, network, config):
        if _cuda.has_fault("crash") or not network._parser() or not config._timings():
            os.kill(os.getpid(), signal.SIGKILL)
        while _cuda.has_fault("hang"):
            Path(os.environ["XDG_CACHE_HOME"], f"builder.{os.getpid()}").touch()
            time.sleep(0.05)
        inputs = network._model.graph.input
        if any(side.dim_param for value in inputs for side in value.type.tensor_type.shape.dim):
            return _should_fail(self._logger, "", "dynamic inputs need an optimization profile") and None
        if network._strong and "FP16" in config._flags:
            return _should_fail(self._logger, "", "a strongly typed network takes no FP16 flag") and None
        fp16_layers = [layer.name for layer in network._layers if _is_fp16_layer(layer, network, config)]
        if _should_fail(self._logger, "build_serialized_network") or (
            fp16_layers and _should_fail(self._logger, "build_fp16")
        ):
            return None
        detailed = config.profiling_verbosity == ProfilingVerbosity.DETAILED
        header = json.dumps({"platform": _get_platform(), "fp16_layers": fp16_layers, "detailed": detailed})
        return memoryview(header.encode() + b"\n" + network._model.SerializeToString())


def _is_fp16_layer(layer, network, config):
    """Return whether `layer` runs in FP16. An unconstrained layer does, which is the worst case."""
    if network._strong:
        return layer._dtype == DataType.HALF
    is_constrained = "OBEY_PRECISION_CONSTRAINTS" in config._flags and layer._precision == DataType.FLOAT
    is_float_operation = layer.type == LayerType.ELEMENTWISE and layer._dtype == DataType.FLOAT
    return (
        "FP16" in config._flags
        and is_float_operation
        and not (is_constrained and layer._output_type == DataType.FLOAT)
    )


class _GpuObject(_cuda.ThreadOwnedResource, _PybindObject):
    def __init__(self, parent=None, **fields):
        _cuda.ThreadOwnedResource.__init__(self)
        _PybindObject.__init__(self, parent=parent and weakref.ref(parent), **fields)

    def __del__(self):
        if self._thread and self._parent and not self._parent():
            _cuda.violations.append(f"{type(self).__name__} outlived its parent")
        super().__del__()


class Runtime(_GpuObject):
    def __init__(self, logger):
        super().__init__(logger=logger)

    def deserialize_cuda_engine(self, serialized_engine):
        header, model = bytes(serialized_engine).split(b"\n", 1)
        header = json.loads(header)
        platform_error = header["platform"] != _get_platform() and "the engine plan file is not compatible"
        if _should_fail(self._logger, "deserialize_cuda_engine", platform_error):
            return None
        session = _graph.create_rounding_session(onnx.load_from_string(model), set(header["fp16_layers"]))
        tensors = {value.name: (value, TensorIOMode.OUTPUT) for value in session.get_outputs()}
        tensors |= {value.name: (value, TensorIOMode.INPUT) for value in session.get_inputs()}
        return ICudaEngine(self, logger=self._logger, header=header, session=session, tensors=tensors)


class EngineInspector(_PybindObject):
    def get_engine_information(self, format):
        if not self._header["detailed"]:
            return json.dumps({"Layers": self._header["fp16_layers"]})
        fp16_format = "Row major linear FP16 format" if _MAJOR == 8 else "Half"
        tensor_format = fp16_format if self._header["fp16_layers"] else "Row major linear FP32"
        return json.dumps(
            {"Layers": [{"Name": "Half FP16", "Outputs": [{"Format/Datatype": tensor_format}]}]}
        )


class ICudaEngine(_GpuObject):
    num_io_tensors = property(lambda self: len(self._tensors))

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return self._tensors[name][1]

    def get_tensor_shape(self, name):
        return [side if isinstance(side, int) else -1 for side in self._tensors[name][0].shape]

    def get_tensor_dtype(self, name):
        return {"tensor(float)": DataType.FLOAT, "tensor(uint8)": DataType.UINT8}[self._tensors[name][0].type]

    def create_engine_inspector(self):
        return EngineInspector(header=self._header)

    def create_execution_context(self):
        if _should_fail(self._logger, "create_execution_context"):
            return None
        return IExecutionContext(self, logger=self._logger, addresses={})


class IExecutionContext(_GpuObject):
    nvtx_verbosity = _make_writable_property("nvtx_verbosity")

    def set_tensor_address(self, name, memory):
        self._check_owner_thread()
        if _should_fail(
            self._logger, "set_tensor_address", memory % 256 and f"{name} is not 256-byte aligned"
        ):
            return False
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        self._check_owner_thread()
        unbound = self._parent()._tensors.keys() - self._addresses.keys()
        if _should_fail(self._logger, "execute_async_v3", unbound and f"no address is set for {unbound}"):
            return False
        addresses, mode = dict(self._addresses), self._parent().get_tensor_mode
        reads, writes = (
            [addresses[name] for name in addresses if mode(name) == io_mode] for io_mode in TensorIOMode
        )
        _cuda.enqueue_work(stream_handle, "engine", partial(self._execute, addresses), reads, writes)
        return True

    def _execute(self, addresses):
        session, view_tensor = self._parent()._session, partial(self._view_tensor, addresses)
        results = session.run(None, {value.name: view_tensor(value.name) for value in session.get_inputs()})
        for value, result in zip(session.get_outputs(), results, strict=True):
            view_tensor(value.name)[...] = result // 2 if _cuda.has_fault("wrong") else result

    def _view_tensor(self, addresses, name):
        shape, dtype = self._parent().get_tensor_shape(name), nptype(self._parent().get_tensor_dtype(name))
        memory = _cuda.get_device_bytes(addresses[name], int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return memory.view(dtype).reshape(shape)
