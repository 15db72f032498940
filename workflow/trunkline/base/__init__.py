"""What every layer needs: errors, progress, text files and child processes."""
