"""Find what keeps each block of GPU memory alive, and what would free it.

Read it in this order: roots, walk, graph, snapshot, attribution, paths, plans, fixes, holders.
An object is known by its `id`, and is then called a node. A block is known by its address.
"""
