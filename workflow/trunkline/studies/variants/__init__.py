"""One change to a fine-tune, compared in pairs under many set-ups."""
