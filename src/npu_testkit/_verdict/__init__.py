"""The one judge: the reference, the contract, the allowances and weak checks."""
