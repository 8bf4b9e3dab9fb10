"""Plan a store, and fill its shards with answers and activations."""
