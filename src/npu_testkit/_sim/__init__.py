"""The simulated npu device. Nearly all use of private torch APIs is here."""
