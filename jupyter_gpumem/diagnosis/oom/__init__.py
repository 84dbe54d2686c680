"""An out-of-memory error in this very process: what filled the card, and what to do about it.

`stack`, `step`, `surplus` and `dialects` gather the evidence, as names and numbers. `clearing` and
`shrinking` turn it into remedies, and `verdict` puts those in order.
"""
