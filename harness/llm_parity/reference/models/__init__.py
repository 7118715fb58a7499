"""The FP32 reference and the same-dtype reference: loading them, and running them."""
