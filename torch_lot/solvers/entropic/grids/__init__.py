"""Transport between measures on grids, where the kernel is a product over the axes."""
