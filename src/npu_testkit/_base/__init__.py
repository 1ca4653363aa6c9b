"""What every layer shares: errors, settings, chips and facts about operators."""
