"""What the simulated device computes for the operators that have no CPU kernel, written from their maths."""
