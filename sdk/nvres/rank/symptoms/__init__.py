"""What a rank notices of itself while it trains: stalls, growing memory and wrong numbers."""
