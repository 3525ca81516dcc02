"""`tune`: find the fastest settings for one model, GPU and build by measuring them."""
