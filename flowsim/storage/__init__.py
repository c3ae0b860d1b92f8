"""The HDF5 file of a run, and the migration of older files. No other package imports h5py."""
