"""Find, read and inspect checkpoints, and derive other formats from them."""
