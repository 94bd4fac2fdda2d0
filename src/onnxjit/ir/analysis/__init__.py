"""What can be known of a tensor's values while it is traced."""
