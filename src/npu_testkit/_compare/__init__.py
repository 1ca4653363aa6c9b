"""Values in, verdict and explanation out. Knows no device."""
