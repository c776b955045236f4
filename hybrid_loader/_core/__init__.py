"""What every layer may use: errors, limits, the request for a block, and small tools."""
