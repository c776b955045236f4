"""Sources with no random access: reading them in order, rewinding them and resuming them."""
