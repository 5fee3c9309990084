"""Maximum entropy on given draws, held in memory or in Dask."""
