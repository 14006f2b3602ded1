"""What `--notify` sends, and when. The way to send is handed in from outside."""
