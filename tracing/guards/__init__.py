"""Guards: deciding whether a graph that was traced earlier is still right for this call.

A function's Python runs only while it is traced. Whatever that Python reads, such as
`self.config["rate"]`, is baked into the graph. A *guard* checks that one such piece of Python state
is still what it was, and a cached graph is used only while all its guards hold. The tensors among
the arguments need no guards, since they are the graph's inputs.

The method
----------
`TraceMonitor` (monitor.py) is the entry point. It works in three phases.

1. Before the trace, a static analysis finds all the state that the call may read, on any branch.
   bytecode.py summarizes each function as the access paths that it uses. object_analysis.py follows
   those paths through the live objects, and call_analysis.py follows calls into other functions.
   Each attribute or item that they look up is recorded, with its value, in a snapshot
   (snapshot.py). The analysis may find too much, which costs a needless retrace, but it must never
   find too little.
2. During the trace, an observer (observer.py) uses Python's profiler hook to see which library
   functions really run. It hands an installed package's functions to the analysis as they start,
   and notes any call that reads the clock, a file or the like (external.py).
3. After the trace, the monitor repeats every lookup. If the function changed nothing that it reads,
   and read nothing external, the lookups are compiled into one checking function (checks.py).
   Otherwise no graph can stand for the function, and the monitor returns an `Uncacheable` that says
   why. The caller then runs the function eagerly, or raises.

Terms
-----
access path
    A variable, and the attributes and items that are then taken from it: `self.config["rate"]`.
lookup
    One step of an access path on a live object, with the value that it gave (lookups.py). A guard
    is a lookup that is repeated before each call.
escape
    As in a compiler's escape analysis, a value escapes when it goes where the analysis cannot
    follow it: into a list, say, or to a library. Any code may then get hold of it.
unrooted path
    An access path that starts from an unknown value, as `layer.weight` does in `for layer in ...`.
    It is followed from every object that has escaped.
external read
    Taking a value from outside Python's objects: the clock, a file, a database or entropy. No guard
    can check such a value.
user's, installed and trusted code
    The three kinds of package, which differ in when their code is analyzed (packages.py). A
    *library* is an installed or a trusted package.

The other files
---------------
libraries.py says where libraries' objects keep their state, arrays.py compares captured arrays, and
seeding.py excuses one harmless request for entropy. purity.py and kernels.py use the monitor for
other code that is traced once: branches, loop steps, gradient rules and JAX kernels. copies.py
catches a change that a traced function makes to its copy of an argument.
"""
