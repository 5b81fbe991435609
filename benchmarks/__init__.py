"""Every published figure. Run each as ``python -m benchmarks.NAME --data FOLDER``."""
