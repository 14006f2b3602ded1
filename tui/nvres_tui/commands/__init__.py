"""One module for each subcommand. They load Textual and numpy only once they need them."""
