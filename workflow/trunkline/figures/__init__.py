"""Tables as PDF and PNG."""
