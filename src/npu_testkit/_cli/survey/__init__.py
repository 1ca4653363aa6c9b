"""`python -m npu_testkit survey`: what one card does with each common operator in each dtype."""
