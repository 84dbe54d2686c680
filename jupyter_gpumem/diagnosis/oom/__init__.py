"""An out-of-memory error in this very process: what filled the GPU, and what to do about it.

`stack`, `step` and `scene` gather the measurements. `verdict` then asks `leftovers`, `growth`,
`graphs`, `outside`, `request` and `batch` in turn, and `room` plans what each remedy must free.
"""
