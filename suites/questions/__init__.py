"""What is asked: items from files, their candidates, and the bundled sets."""
