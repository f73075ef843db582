"""Reads and alters saved files, and gives an altered file a right checksum again."""

import json

from safetensors import safe_open
from safetensors.numpy import save_file

from unified_api.tracing.files.container import checksum


def read(path):
    """Return a file's metadata, without the prefix of its keys, and its arrays as stored."""
    with safe_open(path, "np") as file:
        fields = {name.removeprefix("unified_api."): x for name, x in file.metadata().items()}
        return fields, {name: file.get_tensor(name) for name in file.offset_keys()}


def write(path, fields, arrays, *, sign=True):
    """Write what `read` returned. With `sign`, the checksum is computed afresh."""
    fields = {**fields, "sha256": checksum(fields, arrays)} if sign else fields
    save_file(arrays, path, {f"unified_api.{name}": x for name, x in fields.items()})


def rewrite(path, change):
    """Let `change` alter the file's JSON document in place, and write the file again."""
    fields, arrays = read(path)
    document = json.loads(fields["document"])
    change(document)
    write(path, {**fields, "document": json.dumps(document)}, arrays)
