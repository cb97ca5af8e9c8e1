"""The CPU backend: a tracing compiler on llvmlite, and the loops that it compiles."""
