"""The invoke collection. A task parses its flags, calls the library and prints.

Every task is defined on every run, so each imports what it needs only when it is called.
"""

import sys

# invoke turns bytecode off, which would have every run compile this package again.
sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)

from invoke import Collection

from tpustack.tasks import allocations, command_line, inner_loop, ray, slices, start

namespace = Collection(*start.TASKS, *allocations.TASKS, *slices.TASKS, *inner_loop.TASKS, *ray.TASKS)
command_line.make_strict(namespace)
