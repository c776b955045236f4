"""From a task, through the source and the transforms, to rows."""
