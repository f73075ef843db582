"""The cache of compiled code on disk, which lets a second process skip the compiler.

Each entry is a file that is named by its *key*, a hash of everything that its contents depend on.
So an entry is never out of date: a change to the program, the machine or the software gives another
key. There are two kinds of entry. `codegen/jit.py` stores object code under the hash of its LLVM
IR, and `runtime/stored_images.py` stores the rest of an executable under the hash of its program.

- `store.py` reads, writes and evicts the files.
- `fingerprint.py` describes the machine and the software, which are part of every key.
- `program_index.py` hashes a program, and lets an entry refer to its data without holding them.
"""
