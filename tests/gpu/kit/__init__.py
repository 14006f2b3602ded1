"""The GPU kit: `pack` makes the folder, and its `run` qualifies a machine. See docs/gpu-kit.md."""
