"""The few ideas that everything else shares: problem, kernel, GPU and table."""
