"""Networks, scaling, and the checkpoint that holds them."""
