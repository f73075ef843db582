"""Changing a file as another writer might, so that its checksum is right again."""

import json

from safetensors import safe_open
from safetensors.numpy import save_file

from unified_api.tracing.files.container import checksum


def read(path):
    """The metadata without its prefix, and the arrays as they are stored."""
    with safe_open(path, "np") as file:
        fields = {name.removeprefix("unified_api."): x for name, x in file.metadata().items()}
        return fields, {name: file.get_tensor(name) for name in file.offset_keys()}


def write(path, fields, arrays, *, sign=True):
    fields = {**fields, "sha256": checksum(fields, arrays)} if sign else fields
    save_file(arrays, path, {f"unified_api.{name}": x for name, x in fields.items()})


def rewrite(path, change):
    """Apply `change` to the document, in place."""
    fields, arrays = read(path)
    document = json.loads(fields["document"])
    change(document)
    write(path, {**fields, "document": json.dumps(document)}, arrays)
