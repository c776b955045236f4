"""The loader layer: checks options, joins the parts, and gives iterators and checkpoints."""
