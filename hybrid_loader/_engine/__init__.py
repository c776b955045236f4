"""Reading ahead, on threads and in Grain's workers, and building batches.

A batch passes through these modules in this order:

- `engine` receives a request for some steps, and finds the `cursor` that has read ahead for it.
- The cursor divides the coming steps into `tasks`. `sizes` decides how large they are.
- `executors` and `workers` run each task. `assigning` looks up the indices of its records, and
  `reading` reads the records, runs the transforms and stacks the rows.
- The `results` go back to the cursor, which hands them out in step order.

Start with the types in `tasks`. docs/contributing.md defines terms such as series, origin, loose,
position and share, and follows one batch through the code.
"""
