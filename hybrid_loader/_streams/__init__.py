"""Sources with no random access: reading them in order, going back, and resuming."""
