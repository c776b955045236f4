"""The structure, shapes and dtypes that all records share."""
