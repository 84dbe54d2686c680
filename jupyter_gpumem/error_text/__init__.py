"""From an error to its family, facts, cause and advice."""
