"""Running one computation on the CPU and on the device, and comparing the two."""
