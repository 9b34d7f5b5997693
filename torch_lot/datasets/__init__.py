"""Pictures, folders, tables and splits, as tensors. Nothing here knows Lightning."""
