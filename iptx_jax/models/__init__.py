"""One decoder, and the Hugging Face families that map onto it.

Array names end in their axes: B batch, L length, D width, H heads, K head width, V rows of a table.
"""
