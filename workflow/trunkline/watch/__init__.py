"""Seeing each file that a user's code opens, and stopping a job at one that was not planned."""
