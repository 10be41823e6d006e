"""Record a user's elementwise function once, as an expression that can be stored, compared and evaluated.

Nothing here knows of matrices or devices. `matrix/mapped.py` applies an expression to a lazy matrix, and
`kernels/elementwise.py` evaluates one on a device.
"""
