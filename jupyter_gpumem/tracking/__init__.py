"""Keep the books: each card's account, each block's cell, and what happens during a span."""
