"""What the simulator replaces in torch."""
