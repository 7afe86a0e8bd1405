"""Slices through their life: naming, allocating, reaching, checking, healing and deleting them."""
