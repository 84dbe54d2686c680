"""Keep the books: each GPU's account, each block's cell, and what happens during a span."""
