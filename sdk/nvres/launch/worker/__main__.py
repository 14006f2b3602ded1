"""A worker that is a new interpreter. See `Program.command`."""

import sys

from nvres.launch.worker.program import Program, run_program

run_program(Program.from_arguments(sys.argv[1:]))
