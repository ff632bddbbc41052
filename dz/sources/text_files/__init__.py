"""What CSV and JSON Lines share: unpacking and decoding a file, dividing it among tasks, and reporting bad lines."""
