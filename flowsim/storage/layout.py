"""Arrays in an HDF5 file, with every byte under one of HDF5's checksums.

From the format of HDF5 1.10 on, all metadata has checksums, except the heap that holds strings of
variable length. A small array is stored in its object header, under the header's checksum. A large
one is stored in chunks, each with a checksum of its own.

A run has over forty arrays, mostly small. They go through h5py's low-level calls, because the
bookkeeping of its `Dataset` and `attrs` would cost more than the reading and writing.
"""

from collections.abc import Mapping
from functools import cache

import h5py
import numpy as np
from h5py import h5a, h5d, h5ds, h5p, h5s, h5t

from flowsim.storage.variables import Variable

HDF5_FORMAT = ("v110", "v110")
_COMPACT_BYTES = 64_000  # a header's entry holds up to 64 KiB
_CHUNK_BYTES = 16e6  # a larger array is chunked by rows, as libhdf5 copies a chunk to verify it
# The attributes that `write_variables` and HDF5's dimension scales put on an array.
ARRAY_ATTRIBUTES = {b"long_name", b"dtype", b"CLASS", b"NAME", b"DIMENSION_LIST", b"REFERENCE_LIST"}
_STRING_DTYPE = h5py.string_dtype()


def write_array(group: h5py.Group, name: str, values: np.ndarray) -> h5d.DatasetID:
    """Write `values` as the checksummed dataset `name` in `group`."""
    values = np.asarray(values, _STRING_DTYPE if values.dtype.kind == "U" else None, order="C")
    file_type, memory_type = _get_hdf5_types(values.dtype)
    space = h5s.create_simple(values.shape)
    dataset = h5d.create(
        group.id, name.encode(), file_type, space, _create_storage_properties(values)
    )
    dataset.write(h5s.ALL, h5s.ALL, values, memory_type)
    return dataset


@cache
def _get_hdf5_types(dtype: np.dtype) -> tuple[h5t.TypeID, h5t.TypeID]:
    return h5t.py_create(dtype, logical=True), h5t.py_create(dtype)


def _create_storage_properties(values: np.ndarray) -> h5p.PropDCID:
    storage = h5p.create(h5p.DATASET_CREATE)
    storage.set_obj_track_times(False)
    if values.dtype.kind == "O":  # only references to the heap
        return storage
    if values.nbytes <= _COMPACT_BYTES:
        storage.set_layout(h5d.COMPACT)
        return storage
    is_single_chunk = values.ndim == 1 or values.nbytes <= _CHUNK_BYTES
    storage.set_chunk(values.shape if is_single_chunk else (1, *values.shape[1:]))
    # Fletcher-32 alone accepts a chunk that was zeroed along with its sum, and cannot tell 0 from
    # −1. Deflate at level 0 does not compress, but adds a header and Adler-32, which detect both.
    storage.set_deflate(0)
    storage.set_fletcher32()
    return storage


def write_attribute(owner: h5d.DatasetID | h5py.h5g.GroupID, name: str, value: str | int) -> None:
    """Write the scalar `value` as the attribute `name` of `owner`."""
    values = np.array(value, _STRING_DTYPE if isinstance(value, str) else np.int64)
    file_type, memory_type = _get_hdf5_types(values.dtype)
    h5a.create(owner, name.encode(), file_type, h5s.create(h5s.SCALAR)).write(values, memory_type)


def write_variables(
    file: h5py.File, variables: Mapping[str, Variable], arrays: Mapping[str, np.ndarray]
) -> None:
    """Write `arrays` to `file`, with netCDF's descriptions and dimensions from `variables`."""
    datasets = {name: _write_variable(file, name, variables[name], arrays[name]) for name in arrays}
    scales: dict[str, h5d.DatasetID] = {}
    for name, dataset in datasets.items():
        for axis, dimension in enumerate(variables[name].dimensions):
            if dimension not in scales:
                scales[dimension] = datasets.get(dimension) or write_array(
                    file, dimension, np.arange(arrays[name].shape[axis])
                )
                h5ds.set_scale(scales[dimension], dimension.encode())
            if dimension != name:
                h5ds.attach_scale(dataset, scales[dimension], axis)


def list_datasets(variables: Mapping[str, Variable]) -> set[str]:
    """Return the names of the datasets that `write_variables` creates for `variables`."""
    return set(variables).union(*(variable.dimensions for variable in variables.values()))


def _write_variable(
    file: h5py.File, name: str, variable: Variable, values: np.ndarray
) -> h5d.DatasetID:
    is_boolean = values.dtype.kind == "b"  # netCDF has no booleans
    dataset = write_array(file, name, values.view(np.int8) if is_boolean else values)
    write_attribute(dataset, "long_name", variable.description)
    if is_boolean:
        write_attribute(dataset, "dtype", "bool")  # xarray's convention
    return dataset


def has_variable(file: h5py.File, name: str) -> bool:
    """Return whether `name` exists with the description that `write_variables` gives it."""
    path = name.encode()
    return file.id.links.exists(path) and h5a.exists(file.id, b"long_name", obj_name=path)


def read_variable(file: h5py.File, name: str) -> np.ndarray:
    """Read the dataset `name` of `file`, and restore strings and booleans to their numpy types."""
    dataset = h5d.open(file.id, name.encode())
    dtype = dataset.dtype
    if dtype.kind == "O":
        return file[name].asstr()[...].astype(str)
    values = np.zeros(dataset.shape, dtype)
    if values.size:
        dataset.read(h5s.ALL, h5s.ALL, values, _get_hdf5_types(dtype)[1])
    return values.astype(bool) if dtype == np.int8 and h5a.exists(dataset, b"dtype") else values
