"""The one judge: it finds the truth, settles what is open, measures the noise, and decides."""
