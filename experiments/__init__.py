"""Studies and benchmarks: python -m experiments configs/NAME.toml"""
