"""Builds larger operations, such as chains and the SVD, from products and passes.

A pass reads a matrix once, to multiply it by a few vectors. The algorithms ask a runtime for products and
passes, and know nothing of devices.
"""
