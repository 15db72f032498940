"""Running the two arms of a pair in fresh processes: cap, meter, classify."""
