"""What is read ahead, in which sizes, and where it is kept."""
