"""One decoder, its families, LoRA, and the weights that fill them."""
