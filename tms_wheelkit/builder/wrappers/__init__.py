"""The scripts that stand before the compilers on both backends: flags, --jobs, the compile cache, memory and shards."""
