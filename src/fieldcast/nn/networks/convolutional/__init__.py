"""Networks that forecast all leads at once, by convolution."""
