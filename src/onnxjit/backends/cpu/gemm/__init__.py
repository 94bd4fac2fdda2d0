"""Matrix products. Rules choose an arithmetic and pack the weights for one shared micro-kernel."""
