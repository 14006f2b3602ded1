"""The operator's side: commands and the dashboard."""
