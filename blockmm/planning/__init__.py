"""The tiler and its cost model: integers in, a frozen plan out. No torch, zarr or I/O."""
