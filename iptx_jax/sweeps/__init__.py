"""`iptx sweep`: many runs that share their steps, and one table."""
