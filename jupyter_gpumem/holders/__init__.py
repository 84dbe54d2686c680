"""Find what keeps each block of GPU memory alive, and what would free it.

Read the modules in this order: roots, index, walk, graph, snapshot, attribution, members, paths,
summary, plans, fixes, search. An object is identified by its `id`, which is called a node. A block
of GPU memory is identified by its address.
"""
