"""Schemas of records, and converting values, tables and Arrow data to checked NumPy arrays."""
