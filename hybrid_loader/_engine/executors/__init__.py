"""Where tasks run: on threads, in the caller, or in worker processes."""
