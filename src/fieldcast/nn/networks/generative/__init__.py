"""Networks that denoise the future."""
