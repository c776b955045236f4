"""What every layer may use: errors, limits, the types of requests, and small utilities."""
