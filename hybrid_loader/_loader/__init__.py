"""The top layer: it checks the options, connects the others, and has iterators and checkpoints."""
