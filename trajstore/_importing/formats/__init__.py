"""One reader for each format, and the containers that they share."""
