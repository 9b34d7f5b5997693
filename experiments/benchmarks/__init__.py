"""Speed and memory, beside the peers that do the same job."""
