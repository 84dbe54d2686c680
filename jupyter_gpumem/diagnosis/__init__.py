"""Turn evidence into a cause and advice: errors, warnings and set-up checks."""
