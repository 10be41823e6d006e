"""Where results go: places, the journal, and arrays as zarr, .npy or memory."""
