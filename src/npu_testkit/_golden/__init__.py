"""Recording a reference once and replaying it anywhere."""
