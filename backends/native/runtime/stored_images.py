"""Keeps the image of a compiled program in the cache on disk, under a hash of the program.

An entry is a line of JSON, followed by the bytes of the table and of the arrays that the compiler
made. It names its libraries of machine code by their own keys. For the user's arrays and objects it
holds only references, which `cache/program_index.py` resolves.

A program with no entry, because its image cannot or may not be stored, still finds its libraries in
the cache after it has been scheduled.
"""

import contextlib
import io
import json
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from unified_api.backends.native.cache import store
from unified_api.backends.native.cache.program_index import (
    DTYPES_BY_NAME,
    NotCacheable,
    ProgramIndex,
)
from unified_api.backends.native.codegen.libraries import (
    CompiledRoutine,
    Library,
    loaded_libraries,
    lock,
)
from unified_api.backends.native.runtime.images import (
    FallbackRow,
    ImageConstant,
    PlacedView,
    ProgramImage,
)
from unified_api.core import Program, TensorSpec, make_spec


def stored_or_compiled(
    program: Program, options: object, compile_image: Callable[[], ProgramImage]
) -> ProgramImage:
    """Return a program's image from the cache, or else compile the image and try to store it.

    `options` is all else that `compile_image` depends on, as data that JSON can hold.
    """
    index = None
    if store.is_enabled():
        with contextlib.suppress(NotCacheable):
            index = ProgramIndex(program)
    if index is None:
        return compile_image()
    key = store.key_of(b"image", index.digest.encode(), json.dumps(options).encode())
    contents = store.read(key)
    if contents is not None:
        with contextlib.suppress(NotCacheable):
            return _decode(contents, index)
    image = compile_image()
    with contextlib.suppress(NotCacheable):
        store.write(key, _encode(image, index))
    return image


def _encode(image: ProgramImage, index: ProgramIndex) -> bytes:
    """Return the contents of an image's entry, and make sure that its libraries are stored."""
    libraries: dict[Library, int] = {}
    arrays = [image.words]

    def routine(x: CompiledRoutine) -> list[int]:
        return [libraries.setdefault(x.library, len(libraries)), x.index]

    def constant(x: ImageConstant) -> list[Any]:
        reference = index.refer_to_constant(x.array) if x.may_be_users else None
        if reference is None:
            arrays.append(x.array)
        return [reference, x.array.nbytes, x.words]

    def view(x: PlacedView) -> list[Any]:
        return [_encode_spec(x.spec), x.strides, x.register, x.offset, x.owner]

    def fallback(x: FallbackRow) -> dict[str, Any]:
        return x._asdict() | {
            "node": index.refer_to_node(x.node),
            "input_specs": list(map(_encode_spec, x.input_specs)),
            "inputs": list(map(view, x.inputs)),
            "outputs": list(map(view, x.outputs)),
        }

    header = image._asdict() | {
        "words": image.words.nbytes,
        "routines": [(routine(x), words) for x, words in image.routines],
        "constants": list(map(constant, image.constants)),
        "fallbacks": list(map(fallback, image.fallbacks)),
        "driver": routine(image.driver),
        "worker": image.worker and routine(image.worker),
        "new_arrays": [(shape, dtype.name) for shape, dtype in image.new_arrays],
    }
    header["lapack_version"] = _lapack_version(image.lapack_functions)
    header["libraries"] = [(x.key, len(x.addresses)) for x in libraries]
    for library in libraries:
        if store.read(library.key) is None:  # it was compiled long ago, and has been evicted
            store.write(library.key, library.object_code)
    line = json.dumps(header, separators=(",", ":"), default=int)  # a size may be NumPy's integer
    return b"".join([line.encode(), b"\n", *[x.tobytes() for x in arrays]])


def _lapack_version(function_names: Collection[str]) -> str:
    """Describe the LAPACK that an image calls, if any, which chose the sizes of its workspaces."""
    if not function_names:
        return ""
    import scipy  # slow to import

    return f"{scipy.__version__} {scipy.__file__}"


def _decode(contents: bytes, index: ProgramIndex) -> ProgramImage:
    """Return the image in an entry, and load its libraries."""
    file = io.BytesIO(contents)
    header = json.loads(file.readline())
    if header.pop("lapack_version") != _lapack_version(header["lapack_functions"]):
        raise NotCacheable
    libraries = [_load_library(key, count) for key, count in header.pop("libraries")]

    def routine(library: int, position: int) -> CompiledRoutine:
        return CompiledRoutine(libraries[library], position)

    def constant(reference: list[Any] | None, size: int, words: list[int]) -> ImageConstant:
        if reference is None:
            return ImageConstant(np.frombuffer(file.read(size), np.uint8).copy(), False, words)
        return ImageConstant(index.constant(reference), True, words)

    def view(encoded: list[Any]) -> PlacedView:
        spec, strides, register, offset, owner = encoded
        return PlacedView(_decode_spec(spec), tuple(strides), register, offset, owner)

    def fallback(fields: dict[str, Any]) -> FallbackRow:
        return FallbackRow(**fields)._replace(
            node=index.node(fields["node"]),
            input_specs=list(map(_decode_spec, fields["input_specs"])),
            inputs=list(map(view, fields["inputs"])),
            outputs=list(map(view, fields["outputs"])),
        )

    return ProgramImage(**header)._replace(
        words=np.frombuffer(file.read(header["words"]), np.int64),
        routines=[(routine(*x), words) for x, words in header["routines"]],
        constants=[constant(*x) for x in header["constants"]],
        fallbacks=list(map(fallback, header["fallbacks"])),
        driver=routine(*header["driver"]),
        worker=header["worker"] and routine(*header["worker"]),
        new_arrays=[(tuple(shape), DTYPES_BY_NAME[name]) for shape, name in header["new_arrays"]],
    )


def _load_library(key: str, routine_count: int) -> Library:
    with lock:
        library = loaded_libraries.get(key)
        if library is not None:
            return library
        object_code = store.read(key)
        if object_code is None:
            raise NotCacheable
        return Library(key, object_code, routine_count)


def _encode_spec(spec: TensorSpec) -> list[Any]:
    return [spec.dims, spec.dtype.name]


def _decode_spec(encoded: list[Any]) -> TensorSpec:
    shape, dtype = encoded
    return make_spec(tuple(shape), DTYPES_BY_NAME[dtype])
