"""The simulated npu device. The only user of private torch APIs."""
