"""Reading ahead, on threads and in Grain's workers, and building batches.

A batch comes through these modules, in this order:

- `engine` takes a request for some steps, and finds the `cursor` that has read ahead for it.
- The cursor cuts the coming steps into `tasks`, in the `sizes` that suit the source.
- `executors` and `workers` run each task. `assigning` says which records it needs, and `reading`
  reads them, runs the transforms and stacks the rows.
- The `results` go back to the cursor, which hands them out in the order of their steps.
"""
