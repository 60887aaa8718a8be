"""The Ray launcher. This file imports nothing, since a job's driver has only Ray and the standard library."""
