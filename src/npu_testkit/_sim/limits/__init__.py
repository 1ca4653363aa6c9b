"""What a card refuses or hands to the CPU: the tables, the check of each call, and how a finding is reported."""
