"""`build -r`: turn requirements files into a directory of wheels that installs on the target.

The packages that the files need, directly or not, are called the set.
"""
