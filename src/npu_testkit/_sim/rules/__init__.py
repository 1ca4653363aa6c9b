"""How an Ascend card differs from the CPU, as steps around an operator's CPU kernel."""
