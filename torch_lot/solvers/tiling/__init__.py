"""How compiled kernels hold a measure, and how they find it in a batch."""
