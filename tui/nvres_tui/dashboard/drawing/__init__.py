"""Text, figures and charts as lines of spans, and the one widget that puts them on screen."""
