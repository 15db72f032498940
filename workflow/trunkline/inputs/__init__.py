"""Users' files, code, interpreters and Hub names, each known by its content."""
