"""Read a pickle as data, without importing or calling anything that it names.

A pickle can reach code only through `Unpickler.find_class`. Here that method returns an inert
class, which records its arguments and state. `_Converter` then rebuilds the known kinds of value
from those records. Arrays come from `np.ndarray`, which checks offsets and strides against the
buffer. Neither torch's nor numpy's own reconstruction functions see the file.
"""

import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import numpy as np

from flowsim.support.errors import InputError

CLASS_KEY = "__class__"  # under this key, the dictionary of an object's attributes has its class
ARGUMENT_KEY = "__argument__"  # and under this one with an index, a string that it was created from

# No record of a training needs these. A file that calls one is a program, and is rejected.
_SYSTEM_CALL = re.compile(r"(os|posix|nt|subprocess|sys)\..*|builtins\.(eval|exec|open|__import__)")
_PLAIN_DTYPE = re.compile(r"[<>|=][biufcSU]\d+")
_STORAGE_DTYPES = {
    "torch.DoubleStorage": "f8",
    "torch.FloatStorage": "f4",
    "torch.HalfStorage": "f2",
    "torch.BFloat16Storage": "u2",
    "torch.LongStorage": "i8",
    "torch.IntStorage": "i4",
    "torch.ShortStorage": "i2",
    "torch.CharStorage": "i1",
    "torch.ByteStorage": "u1",
    "torch.BoolStorage": "b1",
    "torch.ComplexFloatStorage": "c8",
    "torch.ComplexDoubleStorage": "c16",
}
_MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")


class TensorArray(np.ndarray):
    """An array that was saved as a torch tensor."""


@dataclass(frozen=True)
class UnsupportedTensor:
    """A sparse, quantised or otherwise special tensor, whose values are not read."""

    constructor: str


class PickledObject:
    """The arguments, state and items of one object in a pickle. `path` names its constructor."""

    path: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any
    mapping: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "PickledObject":
        instance = super().__new__(cls)
        instance.arguments = arguments
        instance.state = None
        instance.mapping = {}
        instance.elements = []
        return instance

    def __init__(self, *arguments: Any) -> None:
        if _SYSTEM_CALL.fullmatch(self.path):
            self()

    def __call__(self, *arguments: Any) -> None:
        raise InputError(
            f"the pickle calls a function through {self.path}, and flowsim runs no code from a "
            "file; save the data alone, as with torch.save(model.state_dict(), path)"
        )

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.mapping[key] = value

    def extend(self, elements: list[Any]) -> None:
        self.elements += elements


class InertUnpickler(pickle.Unpickler):
    """Unpickles every class and function as a subclass of `PickledObject`."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 pickled an array's bytes as `str`
        self.storage_types: dict[str, str] = {}  # by key, for each torch storage that it refers to

    def find_class(self, module: str, name: str) -> type[PickledObject]:
        module = module.replace("__builtin__", "builtins").replace("numpy.core", "numpy._core")
        return type("PickledObject", (PickledObject,), {"path": f"{module}.{name}"})

    def persistent_load(self, identifier: Any) -> Any:
        """Return the (type, key) of a torch storage, or the class of a module in the old format."""
        if identifier[0] == "module":
            return identifier[1]
        _, storage_type, key, _, _, *view = identifier
        self.storage_types[key] = storage_type.path
        return (None if any(view) else storage_type.path), key


def get_item_size(storage_type: str) -> int:
    """Return the bytes per element of `storage_type`, such as "torch.FloatStorage"."""
    return np.dtype(_STORAGE_DTYPES.get(storage_type, "u1")).itemsize


def convert_pickled(
    root: Any, read_storage: Callable[[str], bytes] | None = None, byte_order: str = "<"
) -> Any:
    """Convert `root`, from `InertUnpickler.load`, to dictionaries, lists, arrays and scalars.

    An object becomes the dictionary of its attributes, and a class or function its dotted name.
    `read_storage` returns the bytes of a torch storage by its key, in `byte_order` ("<" or ">").
    """
    return _Converter(read_storage, byte_order).convert(root)


class _Converter:
    def __init__(self, read_storage: Any, byte_order: str) -> None:
        self._read_storage = read_storage
        self._byte_order = byte_order
        self._converted: dict[int, Any] = {}

    def convert(self, value: Any) -> Any:
        """Convert a shared value once. A reference to an enclosing value becomes None."""
        if not isinstance(value, type | PickledObject | dict | list | tuple):
            return value
        if id(value) not in self._converted:
            self._converted[id(value)] = None
            self._converted[id(value)] = self._convert_compound(value)
        return self._converted[id(value)]

    def _convert_compound(self, value: Any) -> Any:
        if isinstance(value, type):
            return value.path  # type: ignore[attr-defined]
        if isinstance(value, dict):
            return {str(self.convert(key)): self.convert(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.convert(item) for item in value]
        return self._convert_call(value.path, value.arguments, value)

    def _convert_call(self, path: str, arguments: tuple[Any, ...], pickled: PickledObject) -> Any:
        match path:
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                return self._build_tensor(*arguments)
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return self.convert(arguments[0])
            case "torch._tensor._rebuild_from_type_v2":
                return self._convert_call(arguments[0].path, arguments[2], pickled)
            case "numpy._core.multiarray._reconstruct":
                _, shape, dtype, is_fortran, content = pickled.state
                return self._build_array(content, dtype, shape, "F" if is_fortran else "C")
            case "numpy._core.numeric._frombuffer" if len(arguments) == 4:
                return self._build_array(*arguments)
            case "numpy._core.multiarray.scalar":
                return self._build_array(arguments[1], arguments[0], (), "C")
            case "_codecs.encode" | "builtins.bytes":  # how protocol 2 writes bytes
                return arguments[0].encode("latin1") if arguments else b""
            case "builtins.getattr":  # a built-in such as torch.relu, or a member of an enum
                return self.convert(arguments[1])
            case "builtins.range" | "builtins.xrange":
                return range(*arguments)
        if re.match(r"(torch|jax|numpy)\..*\._(rebuild|reconstruct|load_from|frombuffer)", path):
            return UnsupportedTensor(path)
        return self._convert_object(pickled)

    def _convert_object(self, pickled: PickledObject) -> Any:
        path = pickled.path
        if pickled.elements:
            return self.convert(pickled.elements)
        if pickled.mapping:
            return self.convert(pickled.mapping)
        state = self.convert(pickled.state)
        if state is None and len(pickled.arguments) == 1:  # an enum, a version or a device
            return self.convert(pickled.arguments[0])
        if path.endswith("._reconstructor"):  # how protocols 0 and 1 create an object
            path = pickled.arguments[0].path
        attributes = {CLASS_KEY: path}
        for index, argument in enumerate(pickled.arguments):  # a named tuple's fields have no names
            if isinstance(argument, str):
                attributes[f"{ARGUMENT_KEY}{index}"] = argument
        for part in state if isinstance(state, list) else [state]:  # `__dict__`, then `__slots__`
            attributes |= part if isinstance(part, dict) else {}
        for name in _MODULE_MEMBERS:  # this gives a torch module the keys of its `state_dict`
            members = attributes.pop(name, None)
            attributes |= members if isinstance(members, dict) else {}
        return attributes

    def _build_tensor(self, storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
        storage_type, key = storage if isinstance(storage, tuple) else (None, None)
        has_flags = any(rest[2:])  # a lazy negation or conjugation
        if storage_type not in _STORAGE_DTYPES or has_flags:
            return UnsupportedTensor(str(storage_type))
        dtype = np.dtype(self._byte_order + _STORAGE_DTYPES[storage_type])
        if 0 in shape:
            return np.empty(shape, dtype).view(TensorArray)
        values = np.frombuffer(self._read_storage(key), dtype)
        if storage_type == "torch.BFloat16Storage":  # the upper half of a float32
            values = (values.astype(np.uint32) << 16).view(np.float32)
        if offset < 0 or not values.size:  # `np.ndarray` does not check an empty buffer
            raise ValueError("a tensor lies outside its storage")
        byte_strides = [stride * values.itemsize for stride in strides]
        return TensorArray(shape, values.dtype, values, offset * values.itemsize, byte_strides)

    def _build_array(self, content: Any, dtype: PickledObject, shape: Any, order: Any) -> Any:
        content = self.convert(content)
        if isinstance(content, list):  # of Python objects
            return content if shape else content[0]
        code = dtype.state[1] + dtype.arguments[0]  # such as "<f8"
        if not _PLAIN_DTYPE.fullmatch(code):
            return None
        content = content.encode("latin1") if isinstance(content, str) else content
        return np.frombuffer(content, code).reshape(shape, order=order) if content else np.empty(0)
