"""Sources that are made of other sources. They can be nested, and still read in bulk.

Each public function has a module of its own name. The modules `pack_*` serve `pack`, and `window*`
serve `windows`.
"""
