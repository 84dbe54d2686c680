"""Keep the books: the account of each card, the record of each cell, and growth."""
