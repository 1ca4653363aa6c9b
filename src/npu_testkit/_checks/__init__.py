"""The checks that users call. Each supplies runs to the judge, and ends in one report."""
