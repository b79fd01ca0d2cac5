"""Pure JAX: arrays in, arrays out."""
