"""What is known to run before what on a card, and the races that this leaves."""
