"""What differs between one device and another."""
