"""What all reports share: prose, the style of figures, and the audit."""
