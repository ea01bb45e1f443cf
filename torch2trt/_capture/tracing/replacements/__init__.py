"""What is traced in the place of some of torch's functions."""
