"""How near maps and gradients are to the right ones."""
