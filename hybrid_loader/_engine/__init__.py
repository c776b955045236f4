"""Reading ahead, on threads and in Grain's workers, and building batches."""
