"""One module for each decoder that `probestack.config.decoding` declares."""
